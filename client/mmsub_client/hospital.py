"""A hospital's folder: its keys, policy, approval, logbook and results."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import mmsub
from mmsub.cohort import Cohort
from mmsub.deployment.description import describe
from mmsub.deployment.papers import Card, Invitation, Proposal, SiteName, Stored, results_folder
from mmsub.deployment.status import Status, is_running, read_status
from mmsub.errors import MmsubError, Problems
from mmsub.federation.agreement import Agreement
from mmsub.privacy.policy import Policy, load_policy
from mmsub.progress import log
from mmsub.settings import unknown_name, validate
from mmsub_client import rules
from mmsub_client.audit_report import audit_report
from mmsub_client.holdings import mismatches, read_holdings
from mmsub_client.keys import Keys, load_keys, make_keys
from mmsub_client.logbook import read_ledger

if TYPE_CHECKING:
    from mmsub_client.doctor import Finding


class Profile(Stored):
    what = "a hospital's file: check --folder, or run `mmsub client init`"

    name: SiteName
    data: Path
    invitation: Invitation


class Approval(Stored):
    what = "an approval from `mmsub client approve`"

    fingerprint: str
    agreement: Agreement


class Review(NamedTuple):
    """An agreement as this site sees it. With any `objections`, it cannot be approved."""

    agreement: Agreement
    description: str
    objections: list[str]


class Hospital:
    """What `mmsub client` does, from Python."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.policy_file = self.folder / "policy.yaml"
        self.card_file = self.folder / "card.json"
        self.approval_file = self.folder / "approval.json"
        self.logbook_folder = self.folder / "logbook"
        self._profile_file = self.folder / "hospital.json"

    @classmethod
    def init(
        cls,
        folder: Path | str,
        invitation: Path | str,
        *,
        name: str | None = None,
        data: Path | str | None = None,
        policy: Path | str | None = None,
    ) -> Self:
        """Make the keys, the policy file and the card.

        Run again, it takes the new invitation, and any new name or data file. It keeps the keys,
        the policy and the logbook.
        """
        self = cls(folder)
        if (name is None or data is None) and not self._profile_file.exists():
            raise MmsubError(f"{folder} is new, so give both --name and --data.")
        values = {
            "name": self.profile.name if name is None else name,
            "data": self.profile.data if data is None else Path(data).absolute(),
            "invitation": Invitation.load(invitation),
        }
        profile = validate(Profile, values, origin="mmsub client init")
        source = Path(policy or (self.policy_file if self.policy_file.exists() else _example()))
        chosen = load_policy(source)
        if self.policy_file.exists() and chosen != self.policy:
            raise MmsubError(f"{self.policy_file} exists, and differs. Edit it, or delete it.")
        cohort = read_holdings(profile.invitation.study, profile.data, chosen.modalities)
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not self.policy_file.exists():
            shutil.copyfile(source, self.policy_file)
        make_keys(self.folder / "keys")
        profile.save(self._profile_file)
        self._write_card(cohort)
        return self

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
    def agreement(self) -> Agreement:
        """The one that this site has approved."""
        if not self.approval_file.exists():
            raise MmsubError(
                f"{self.profile.name} has approved no study. Run `mmsub client approve` on the "
                "coordinator's agreement."
            )
        approval = Approval.load(self.approval_file)
        if approval.agreement.fingerprint != approval.fingerprint:
            raise MmsubError(
                f"The study in {self.approval_file} is not the one that was approved: the file or "
                "mmsub's version changed. Approve the coordinator's agreement again."
            )
        return approval.agreement

    @property
    def results(self) -> Path:
        return results_folder(self.folder, self.agreement)

    def card(self) -> Card:
        """Write the card again, after a change to the policy or the data."""
        profile = self.profile
        study = profile.invitation.study
        return self._write_card(read_holdings(study, profile.data, self.policy.modalities))

    def _write_card(self, cohort: Cohort) -> Card:
        profile, policy = self.profile, self.policy
        known = list(profile.invitation.study.modalities)
        # Not an error, because a policy outlasts a study.
        for name in sorted(set(policy.modalities or ()) - set(known)):
            log.warning("%s: %s", self.policy_file, unknown_name("modality", name, known))
        site = policy.card(cohort.inputs, **self.keys.public)
        if problems := mismatches(site, cohort, profile.invitation.study, policy):
            raise MmsubError("\n".join(problems))
        card = Card(name=profile.name, site=site)
        card.save(self.card_file)
        return card

    def examine(self, agreement: Agreement) -> tuple[Cohort, list[str]]:
        """The patients that this site would use, and every reason why it must not."""
        profile, policy = self.profile, self.policy
        card = agreement.sites.get(profile.name)
        if not card or card.model_dump(include=set(self.keys.public)) != self.keys.public:
            raise MmsubError(
                f"The agreement does not list {profile.name!r} with this site's keys. Send the "
                f"coordinator {self.card_file}, and ask for a new agreement."
            )
        problems = Problems()
        problems.found += policy.objections(agreement, profile.name)
        if card != Card.load(self.card_file).site:
            problems.add(
                f"The agreement's entry for this site differs from {self.card_file}. Send the "
                "coordinator that card, and ask for a new agreement."
            )
        ledger = read_ledger(self.logbook_folder)
        with problems.caught():
            rules.check_budget(
                agreement.study, policy, ledger, ledger.latest(agreement.fingerprint)
            )
        cohort = read_holdings(agreement.study, profile.data, card.modalities)
        return cohort, problems.found + mismatches(card, cohort, agreement.study, policy)

    def review(self, agreement_file: Path | str) -> Review:
        agreement = Proposal.load(agreement_file).agreement
        _, objections = self.examine(agreement)
        return Review(agreement, describe(agreement, self.profile.name), objections)

    def approve(self, review: Review, fingerprint: str) -> None:
        """Approve a reviewed agreement, if it has the `fingerprint` that you were told."""
        if review.objections:
            raise MmsubError("\n".join(["This site cannot approve it:", *review.objections]))
        if "".join(fingerprint.lower().split()) != review.agreement.fingerprint:
            raise MmsubError(
                "The agreement has another fingerprint than the one given. Check all 64 "
                "characters, and ask the coordinator whether the study or the sites changed."
            )
        if is_running(self.folder):
            raise MmsubError("This site's node is running. Stop it, approve, and start it again.")
        agreement = review.agreement
        Approval(fingerprint=agreement.fingerprint, agreement=agreement).save(self.approval_file)

    def run(self) -> Path:
        """Answer the coordinator until the run is over, and return the folder of the results."""
        from mmsub_client.node import run_node

        return run_node(self)

    def status(self) -> Status:
        if not self.approval_file.exists():
            return Status(note=f"{self.profile.name} has approved no study.")
        return read_status(self.folder, self.agreement.fingerprint)

    def doctor(self) -> list["Finding"]:
        from mmsub_client.doctor import diagnose

        return diagnose(self)

    def audit(self) -> str:
        """Verify the audit log, and set it out for people."""
        return f"Audit log of {self.profile.name}\n{audit_report(self.logbook_folder)}"


def _example() -> Path:
    """A wheel holds `configs` inside the package, and a checkout beside it."""
    package = Path(mmsub.__file__).parent
    root = package if (package / "configs").is_dir() else package.parent
    return root / "configs" / "policy.example.yaml"
