"""What a hospital does: enrol, review and approve an agreement, run it, and audit it."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from mmsub._util.errors import MmsubError
from mmsub._util.files import shipped_configs, write_durably
from mmsub._util.progress import log
from mmsub.data.cohort import Cohort
from mmsub.deployment.description import describe
from mmsub.deployment.documents import (
    Card,
    Invitation,
    Proposal,
)
from mmsub.deployment.status import Status, is_running, read_status, running
from mmsub.federation.agreement import Agreement
from mmsub.privacy.policy import load_policy
from mmsub.settings import parse_settings, unknown_name
from mmsub_client.folder import (
    Approval,
    HospitalFolder,
    Profile,
    make_keys,
    mismatches,
    read_local_cohort,
)
from mmsub_client.gate.audit_report import audit_report
from mmsub_client.gate.recovery import recover
from mmsub_client.gate.store import drop_other_answers

if TYPE_CHECKING:
    from mmsub_client.doctor import Finding


class Review(NamedTuple):
    """An agreement as this site sees it. With any `objections`, it cannot be approved."""

    agreement: Agreement
    description: str
    objections: list[str]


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
        self._write_card(cohort)
        return self

    def card(self) -> Card:
        """Write the card again, after a change to the policy or the data."""
        profile = self.profile
        study = profile.invitation.study
        return self._write_card(read_local_cohort(study, profile.data, self.policy))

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

    def review(self, agreement_file: Path | str) -> Review:
        agreement = Proposal.load(agreement_file).agreement
        cohort, objections = self.examine(agreement)
        outlook = [] if objections else self.budgets(agreement, cohort).outlook()
        return Review(agreement, describe(agreement, self.profile.name, outlook), objections)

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
        drop_other_answers(self.store_folder, agreement.fingerprint)

    def run(self) -> Path:
        """Answer the coordinator until the run is over, and return the folder of the results."""
        from mmsub_client.node import run_node

        return run_node(self)

    def status(self) -> Status:
        if not self.approval_file.exists():
            return Status(note=f"{self.profile.name} has approved no study.")
        return read_status(self.folder, self.agreement.fingerprint)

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
        name, approved = self.profile.name, self.approval_file.exists()

        def end_the_run() -> None:
            """Nobody knows which of its rounds were answered, so none may be answered again."""
            if approved and not self.end_mark.exists():
                write_durably(self.end_mark, b"")
                shutil.rmtree(self.store_folder / "answers", ignore_errors=True)
                log.warning("%s cannot resume the approved run. Ask for a new agreement.", name)

        with running(self.folder, self.agreement.fingerprint if approved else "") as board:
            ledger = recover(
                self.store_folder, officer=officer, reason=reason, spent=spent, on_gap=end_the_run
            )
            board.post(stage="recovered")
        return ledger.epsilon
