"""What a hospital does: enrol, review and approve jobs, answer them, and audit them."""

import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from mmsub._util.errors import MmsubError, Problems
from mmsub._util.files import shipped_configs, write_durably
from mmsub._util.progress import log
from mmsub.data.cohort import Cohort
from mmsub.deployment.description import describe
from mmsub.deployment.documents import (
    ID_LENGTH,
    Card,
    Invitation,
    Proposal,
)
from mmsub.deployment.overview import Overview, find
from mmsub.deployment.status import Status, is_running, now, read_status, running
from mmsub.federation.agreement import Agreement
from mmsub.learning.base import model_of
from mmsub.privacy.policy import load_policy
from mmsub.settings import parse_settings, unknown_name
from mmsub.study import Study
from mmsub_client.folder import (
    Approval,
    Ending,
    HospitalFolder,
    Members,
    Profile,
    make_keys,
    mismatches,
    read_local_cohort,
)
from mmsub_client.gate.audit_report import audit_report
from mmsub_client.gate.recovery import recover
from mmsub_client.machine import Device, find_device
from mmsub_client.overview import overview_of
from mmsub_client.proposals import Proposals

if TYPE_CHECKING:
    from mmsub_client.doctor import Finding

_LISTED_BY = "mmsub client proposals"


class Review(NamedTuple):
    """An agreement as this site sees it. With any `objections`, it cannot be approved.

    Attributes:
        by_hand: Whether it came as a file, so that the hospitals compare its fingerprint.
        weights: For each modality that needs a model here, any folder of pretrained weights.
    """

    agreement: Agreement
    description: str
    objections: list[str]
    by_hand: bool
    with_gpu: bool
    weights: Mapping[str, Path | None]


class Hospital(HospitalFolder):
    """What `mmsub client` does, from Python."""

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
        the policy, the ledger and the audit log.
        """
        self = cls(folder)
        if (name is None or data is None) and not self._profile_file.exists():
            raise MmsubError(f"{folder} is new, so give both --name and --data.")
        values = {
            "name": self.profile.name if name is None else name,
            "data": self.profile.data if data is None else Path(data).absolute(),
            "invitation": Invitation.load(invitation),
        }
        profile = parse_settings(Profile, values, origin="mmsub client init")
        example = shipped_configs() / "policy.example.yaml"
        source = Path(policy or (self.policy_file if self.policy_file.exists() else example))
        chosen = load_policy(source)
        if self.policy_file.exists() and chosen != self.policy:
            raise MmsubError(f"{self.policy_file} exists, and differs. Edit it, or delete it.")
        cohort = read_local_cohort(profile.invitation.study, profile.data, chosen)
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        if not self.policy_file.exists():
            shutil.copyfile(source, self.policy_file)
        make_keys(self.folder / "keys")
        profile.save(self._profile_file)
        self._write_card(profile.invitation.study, cohort)
        return self

    def card(self, proposal: str | None = None) -> Card:
        """Write the card again, after a change to the policy or the data.

        With the ID of a `proposal`, it gains what this site holds of that study's modalities.
        """
        profile, policy = self.profile, self.policy
        study = self._proposed(proposal).study if proposal else profile.invitation.study
        before = Card.load(self.card_file).site.modalities if self.card_file.exists() else ()
        others = [name for name in before if name in (policy.modalities or before)]
        return self._write_card(study, read_local_cohort(study, profile.data, policy), others)

    def _write_card(self, study: Study, cohort: Cohort, before: Sequence[str] = ()) -> Card:
        """Of those that it had `before`, it keeps the modalities of other studies."""
        profile, policy = self.profile, self.policy
        others = [name for name in before if name not in study.modalities]
        known = [*study.modalities, *others]
        # Not an error, because a policy outlasts a study.
        for name in sorted(set(policy.modalities or ()) - set(known)):
            log.warning("%s: %s", self.policy_file, unknown_name("modality", name, known))
        site = policy.card([*cohort.inputs, *others], **self.keys.public)
        if problems := mismatches(site, cohort, study, policy):
            raise MmsubError("\n".join(problems))
        card = Card(name=profile.name, site=site)
        card.save(self.card_file)
        return card

    def review(self, proposal: Path | str) -> Review:
        """`proposal` is the ID of one that waits here, or the coordinator's agreement file."""
        by_hand = not re.fullmatch(r"\s*[0-9a-fA-F]+\s*", str(proposal)) or Path(proposal).is_file()
        agreement = Proposal.load(proposal).agreement if by_hand else self._proposed(str(proposal))
        cohort, objections = self.examine(agreement)
        outlook = [] if objections else self.budgets(agreement, cohort).outlook()
        problems, device = Problems(), Device("")
        if agreement.uses_models and agreement.study.uses_networks:
            with problems.caught():
                device = find_device(agreement.study, self.profile.data)
        if not by_hand and self._confirmed != agreement.members_fingerprint:
            problems.add(
                "This site has not confirmed these members and their keys. Run `mmsub client "
                f"confirm {agreement.fingerprint[:ID_LENGTH]}`."
            )
        text = describe(agreement, self.profile.name, outlook, [device.text] * bool(device.text))
        weights = {
            name: own.weights for name, own in cohort.inputs.items() if agreement.uses_models
        }
        return Review(agreement, text, objections + problems.found, by_hand, device.is_gpu, weights)

    def approve(self, review: Review, fingerprint: str) -> None:
        """Approve a reviewed agreement if it has `fingerprint`, and download any weights it needs.

        One that came as a file takes the place of every unfinished approval.
        """
        agreement = review.agreement
        if review.objections:
            raise MmsubError("\n".join(["This site cannot approve it:", *review.objections]))
        if _typed(fingerprint) != agreement.fingerprint:
            raise MmsubError(
                "The agreement has another fingerprint than the one given. Check all 64 "
                "characters, and ask the coordinator whether the study or the sites changed."
            )
        for name, folder in review.weights.items():
            model_of(agreement.study, name).fetch_weights(name, folder, agreement.study)
        if review.by_hand:
            # Its fingerprint covers the members' keys.
            Members(fingerprint=agreement.members_fingerprint).save(self.members_file)
            for earlier in set(self.unfinished) - {agreement.fingerprint}:
                self.withdraw_approval(earlier)
        terms = {"fingerprint": agreement.fingerprint, "date": now(), "with_gpu": review.with_gpu}
        self.keep_approval(Approval(agreement=agreement, **terms))

    def decline(self, proposal: str) -> None:
        """Turn a proposal down, or take an approval back. The node then answers no more of it."""
        known = {*(agreement.fingerprint for agreement in Proposals(self)), *self.unfinished}
        fingerprint = find(proposal, {one: one for one in known}, listed_by=_LISTED_BY)
        if self.end_mark_of(fingerprint).exists():
            raise MmsubError("That job is over, so it cannot be declined.")
        write_durably(self.declined_mark(fingerprint), b"")
        self.withdraw_approval(fingerprint)

    def members(self, proposal: str | None = None) -> Agreement:
        """The proposal whose members are to be confirmed: by default, the one that came last."""
        proposals = Proposals(self)
        if proposal is not None:
            return self._proposed(proposal)
        if waiting := sorted(proposals, key=lambda one: proposals.received(one.fingerprint)):
            return waiting[-1]
        raise MmsubError("The members come with a proposal, and none is here. Is the node running?")

    def confirm(self, fingerprint: str) -> None:
        """Accept the members with the `fingerprint` that the other hospitals see, and no others."""
        if _typed(fingerprint) not in {one.members_fingerprint for one in Proposals(self)}:
            raise MmsubError(
                "No proposal here has members with that fingerprint. Check all 64 characters. If "
                "another hospital sees other members than you do, approve nothing."
            )
        Members(fingerprint=_typed(fingerprint)).save(self.members_file)

    @property
    def _confirmed(self) -> str | None:
        return Members.load(self.members_file).fingerprint if self.members_file.exists() else None

    def _proposed(self, start: str) -> Agreement:
        return find(start, {one.fingerprint: one for one in Proposals(self)}, listed_by=_LISTED_BY)

    def fetch(self, model: str) -> Path:
        """Have the node ask for a finished model again, unless it is whole. Returns its folder."""
        known = {job.fingerprint: job for job in self.overview().models}
        job = find(model, known, listed_by="mmsub client models")
        if not self.model_of(self.approval(job.fingerprint).agreement):
            self.want(job.fingerprint)
        return Path(job.model)

    def run(self) -> Path:
        """Answer the last approved job until it is over, and return the folder of the results."""
        from mmsub_client.launcher import run_node

        return run_node(self)

    def serve(self, *, page: int | None = None) -> None:
        """Take proposals and answer approved jobs, for good. `page` is a port on loopback."""
        from mmsub.deployment.page import serving_page
        from mmsub_client.launcher import serve_node

        with serving_page(page, self.overview):
            serve_node(self)

    def status(self) -> Status:
        if self.approval_file.exists():
            return read_status(self.folder, self.agreement.fingerprint)
        note = f"{self.profile.name} has approved no study."
        return read_status(self.folder, "") if is_running(self.folder) else Status(note=note)

    def overview(self) -> Overview:
        """The status, with the proposals, the finished jobs and the budget."""
        return overview_of(self, self.status())

    def doctor(self) -> list[Finding]:
        from mmsub_client.doctor import diagnose

        return diagnose(self)

    def audit(self) -> str:
        """Verify the audit log, and set it out for people."""
        return f"Audit log of {self.profile.name}\n{audit_report(self.store_folder)}"

    def recover(self, *, officer: str, reason: str, spent: float | None = None) -> float:
        """Go on after the ledger or the audit log was lost, rolled back or damaged.

        It is recorded in the audit log. Returns the epsilon that counts as spent.

        Args:
            spent: The epsilon of all studies, where that is more than any ledger here shows.
        """
        name = self.profile.name

        def end_the_runs() -> None:
            """Nobody knows which of their rounds were answered, so none may be answered again."""
            for fingerprint in self.unfinished:
                Ending(date=now()).save(self.end_mark_of(fingerprint))
                log.warning("%s cannot resume an approved run. Ask for a new agreement.", name)
            shutil.rmtree(self.store_folder / "answers", ignore_errors=True)

        with running(self.folder, self.status().agreement) as board:
            ledger = recover(
                self.store_folder, officer=officer, reason=reason, spent=spent, on_gap=end_the_runs
            )
            board.post(stage="recovered")
        return ledger.epsilon


def _typed(fingerprint: str) -> str:
    return "".join(fingerprint.lower().split())
