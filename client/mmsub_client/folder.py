"""A hospital's folder: its keys, policy and approvals, and the patients that it may use."""

from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from mmsub._util.errors import MmsubError, Problems
from mmsub._util.files import write_durably
from mmsub._util.progress import log
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataFile, load_data
from mmsub.data.loading import read_cohort, read_files
from mmsub.deployment.documents import (
    Card,
    Document,
    Invitation,
    SiteName,
    results_folder,
)
from mmsub.federation.agreement import Agreement, SiteCard
from mmsub.jobs.base import Plan
from mmsub.privacy.policy import Policy, load_policy
from mmsub.study import Study
from mmsub.trained.model_folder import FusedModel, load_model
from mmsub_client.gate.budget import Budgets, enlist
from mmsub_client.gate.patients import PatientLists
from mmsub_client.gate.store import DiskStore, drop_other_answers, read_ledger, save_ledger

# The node key is in OpenSSH's form, which a stock SuperNode reads too.
_NODE_FILE = "node.key"
_MASK_FILE = "mask.key"
# Whatever the policy's floor, fewer patients than this cannot consent to be shown apart.
_FEWEST_LEFT_BEHIND = 10


class Keys(NamedTuple):
    node: ec.EllipticCurvePrivateKey
    mask: X25519PrivateKey

    @property
    def public(self) -> dict[str, str]:
        """As they stand on a card."""
        node = self.node.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        mask = self.mask.public_key().public_bytes_raw()
        return {"node_key": node.decode(), "mask_key": mask.hex()}


def make_keys(folder: Path) -> None:
    """Keys that exist are kept: the site may be enrolled with them."""
    folder.mkdir(exist_ok=True, mode=0o700)
    node, mask = ec.generate_private_key(ec.SECP384R1()), X25519PrivateKey.generate()
    unlocked = serialization.NoEncryption()
    fresh = {
        _NODE_FILE: node.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, unlocked),
        _MASK_FILE: mask.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, unlocked),
    }
    for name, content in fresh.items():
        if not (folder / name).exists():
            write_durably(folder / name, content)
    public = load_keys(folder).public["node_key"]
    write_durably(folder / "node.pub", f"{public}\n".encode(), mode=0o644)


def load_keys(folder: Path) -> Keys:
    try:
        node: Any = serialization.load_ssh_private_key((folder / _NODE_FILE).read_bytes(), None)
        mask: Any = serialization.load_pem_private_key((folder / _MASK_FILE).read_bytes(), None)
    except FileNotFoundError, ValueError, TypeError:
        raise MmsubError(
            f"A key in {folder} is missing or damaged. Restore it, or delete the folder, run "
            "`mmsub client init` and enrol again."
        ) from None
    return Keys(node, mask)


def read_local_cohort(
    study: Study, data_file: Path, policy: Policy, held: Collection[str] | None = None
) -> Cohort:
    """All of the data file's patients as one site. Files of other modalities are not opened."""
    own = _local_data(study, data_file, policy, held)
    cohort = read_cohort(study, own, for_training=True, fields=policy.fields)
    usable = [name for name, inputs in cohort.inputs.items() if len(inputs)]
    return cohort.select(np.ones(len(cohort), dtype=bool), usable)


def _local_data(
    study: Study, data_file: Path, policy: Policy, held: Collection[str] | None
) -> DataFile:
    allowed = policy.modalities if held is None else held
    data = load_data(data_file, study)
    if data.site_modalities:
        log.warning("site_modalities is for simulations. All of %s counts as one site.", data_file)
    sources = {n: s for n, s in data.modalities.items() if allowed is None or n in allowed}
    if not sources:
        raise MmsubError(
            f"{data_file} names no modality that the study, the policy and the site's card all "
            "allow. Add one, and send the coordinator a new card."
        )
    labels = data.labels and data.labels.model_copy(update={"site_column": None})
    return data.model_copy(update={"labels": labels, "modalities": sources, "site_modalities": {}})


def data_stamp(study: Study, data_file: Path) -> object:
    """Differs once the data file, or anything that it names, has changed. It opens none of them."""

    def paths_in(value: Any) -> Iterator[Path]:
        if isinstance(value, Path):
            yield from (value, *sorted(value.rglob("*")))
        elif isinstance(value, dict | list | tuple):
            for part in value.values() if isinstance(value, dict) else value:
                yield from paths_in(part)

    try:
        paths = filter(Path.exists, paths_in([data_file, load_data(data_file, study).model_dump()]))
        return [(path, (found := path.stat()).st_size, found.st_ctime_ns) for path in paths]
    except OSError, MmsubError:
        return object()


def mismatches(card: SiteCard, cohort: Cohort, study: Study, policy: Policy) -> list[str]:
    """What the card promises and the data does not bear out."""
    found = [
        f"This site's card says that it holds {name}, but no usable patient in its data file has "
        "that. Fix the data, or send the coordinator a new card."
        for name in card.modalities
        if name in study.modalities and name not in cohort.inputs
    ]
    floor = max(policy.min_patients, _FEWEST_LEFT_BEHIND)
    if card.may_be_left_behind:
        found += [
            f"Going on without this site would show sums over its {len(inputs)} patients with "
            f"{name}, and the floor is {floor}. Write 'may_be_left_behind: false' in the policy."
            for name, inputs in cohort.inputs.items()
            if len(inputs) < floor
        ]
    return found


class Profile(Document):
    what = "a hospital's file: check --folder, or run `mmsub client init`"

    name: SiteName
    data: Path
    invitation: Invitation


class Approval(Document):
    what = "an approval from `mmsub client approve`"

    fingerprint: str
    agreement: Agreement
    date: str = ""
    with_gpu: bool = False


class Members(Document):
    what = "the members from `mmsub client confirm`"
    if_damaged = "Delete it, and confirm them again."

    fingerprint: str


class Ending(Document):
    """When a run ended, and the sites that had a part in it."""

    what = "the record of a finished run"

    date: str = ""
    sites: tuple[str, ...] = ()


class HospitalFolder:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.policy_file = self.folder / "policy.yaml"
        self.card_file = self.folder / "card.json"
        # The one that `run` answers. It has a copy among all the others.
        self.approval_file = self.folder / "approval.json"
        self.members_file = self.folder / "members.json"
        self.store_folder = self.folder / "logbook"
        self._profile_file = self.folder / "hospital.json"
        self._approved = self.folder / "approved"
        self._declined = self.folder / "declined"
        self._wanted = self.folder / "wanted"

    @property
    def profile(self) -> Profile:
        return Profile.load(self._profile_file)

    @property
    def policy(self) -> Policy:
        return load_policy(self.policy_file)

    @property
    def keys(self) -> Keys:
        return load_keys(self.folder / "keys")

    @property
    def decision_files(self) -> tuple[Path, ...]:
        """What the coordinator should hear of when it changes."""
        return self._approved, self._declined, self._wanted, self.policy_file, self.card_file

    @property
    def approved(self) -> set[str]:
        """The fingerprints of all jobs that this site has approved. Release 0.1.0 kept its last."""
        if self._approved.exists() or not self.approval_file.exists():
            return {path.stem for path in self._approved.glob("[!.]*.json")}
        return {Approval.load(self.approval_file).fingerprint}

    @property
    def unfinished(self) -> list[str]:
        return sorted(one for one in self.approved if not self.end_mark_of(one).exists())

    def approval(self, fingerprint: str | None = None) -> Approval:
        """By default, the last."""
        path = self.approval_file
        if fingerprint and self._approved.exists():
            path = self._approved / f"{fingerprint}.json"
        if not path.exists():
            raise MmsubError(
                f"{self.profile.name} has approved no study. Run `mmsub client approve` on the "
                "coordinator's agreement."
            )
        approval = Approval.load(path)
        if {approval.agreement.fingerprint} != {approval.fingerprint, fingerprint} - {None}:
            raise MmsubError(
                f"The study in {path} is not the one that was approved: the file or mmsub's "
                "version changed. Approve the coordinator's agreement again."
            )
        return approval

    def keep_approval(self, approval: Approval) -> None:
        if self.approval_file.exists() and not self._approved.exists():
            last = Approval.load(self.approval_file)
            last.save(self._approved / f"{last.fingerprint}.json")
        approval.save(self._approved / f"{approval.fingerprint}.json")
        approval.save(self.approval_file)
        self.declined_mark(approval.fingerprint).unlink(missing_ok=True)

    def withdraw_approval(self, fingerprint: str) -> None:
        """What the run has spent stays on the ledger."""
        if (
            self.approval_file.exists()
            and Approval.load(self.approval_file).fingerprint == fingerprint
        ):
            self.approval_file.unlink()
        (self._approved / f"{fingerprint}.json").unlink(missing_ok=True)
        drop_other_answers(self.store_folder, self.unfinished)

    def declined_mark(self, fingerprint: str) -> Path:
        return self._declined / fingerprint

    @property
    def wanted(self) -> list[str]:
        """The finished jobs whose model this site asks for again."""
        return sorted(self.approved & {path.name for path in self._wanted.glob("*")})

    def want(self, fingerprint: str, wanted: bool = True) -> None:
        if wanted:
            write_durably(self._wanted / fingerprint, b"")
        else:
            (self._wanted / fingerprint).unlink(missing_ok=True)

    def end_mark_of(self, fingerprint: str) -> Path:
        """It exists once the run is over."""
        return self.folder / "finished" / fingerprint

    def ending(self, fingerprint: str) -> Ending | None:
        """Release 0.1.0 left the mark empty."""
        if not (mark := self.end_mark_of(fingerprint)).exists():
            return None
        return Ending.load(mark) if mark.stat().st_size else Ending()

    def model_of(self, agreement: Agreement) -> FusedModel | None:
        """The run's model, if it is here and whole."""
        folder = results_folder(self.folder, agreement) / "model"
        try:
            return load_model(folder) if folder.exists() else None
        except MmsubError as error:
            log.warning("%s", error)
            return None

    @property
    def agreement(self) -> Agreement:
        """The one that this site approved last. `results`, `end_mark` and `model` are its own."""
        return self.approval().agreement

    @property
    def results(self) -> Path:
        return results_folder(self.folder, self.agreement)

    @property
    def end_mark(self) -> Path:
        return self.end_mark_of(self.agreement.fingerprint)

    @property
    def model(self) -> FusedModel | None:
        return self.model_of(self.agreement)

    def objections(self, agreement: Agreement) -> list[str]:
        """Those that the agreement, the policy and the card show, with no patient in sight."""
        name, own = self.profile.name, Card.load(self.card_file).site
        if not self._is_listed(agreement):
            return [
                f"The agreement does not list {name!r} with this site's keys. Send the "
                f"coordinator {self.card_file}, and ask for a new agreement."
            ]
        found = self.policy.objections(agreement, name)
        if agreement.sites[name] != own:
            found.append(
                f"The agreement's entry for this site differs from {self.card_file}. Once the "
                "coordinator has that card, ask for a new agreement."
            )
        return found

    def _is_listed(self, agreement: Agreement) -> bool:
        card, keys = agreement.sites.get(self.profile.name), self.keys.public
        return card is not None and card.model_dump(include=set(keys)) == keys

    def examine(self, agreement: Agreement) -> tuple[Cohort, list[str]]:
        """The patients that this site would use, and every reason why it must not."""
        profile, policy, problems = self.profile, self.policy, Problems()
        problems.found += self.objections(agreement)
        if not self._is_listed(agreement):
            problems.raise_if_any()
        card = agreement.sites[profile.name]
        is_old = bool(read_ledger(self.store_folder).unlisted)
        cohort = read_local_cohort(agreement.study, profile.data, policy, card.modalities)
        if is_old:
            # A store that is in use or damaged stays as it is, and counts against everyone.
            with suppress(MmsubError), closing(DiskStore(self.store_folder)) as store:
                self.list_patients(store, agreement)
        with problems.caught():
            self.budgets(agreement, cohort).check()
        return cohort, problems.found + mismatches(card, cohort, agreement.study, policy)

    def budgets(self, agreement: Agreement, cohort: Cohort) -> Budgets:
        ledger, lists = read_ledger(self.store_folder), PatientLists(self.store_folder)
        run = ledger.latest(agreement.fingerprint)
        return Budgets(Plan(agreement), self.policy, ledger, lists, cohort, run)

    def list_patients(self, store: DiskStore, agreement: Agreement) -> None:
        """Count the runs whose patients are not known against all that the files name today."""
        study, policy, profile = agreement.study, self.policy, self.profile
        own = _local_data(study, profile.data, policy, agreement.sites[profile.name].modalities)
        found = read_files(study, own, for_training=True, fields=policy.fields)
        named = found.labels.seen.union(*(reading.seen for reading in found.modalities.values()))
        hashes = store.lists.hashes(named.union(*found.cohort.aliases.values()))
        enlist(store.ledger, store.lists, store.ledger.unlisted, hashes)
        save_ledger(self.store_folder, store.ledger)
        log.info("Earlier runs now count against the %d patients that this site holds.", len(named))
