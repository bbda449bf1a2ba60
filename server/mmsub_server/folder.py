"""A coordinator's folder: its register of hospitals, its invitation and the agreement on offer."""

from pathlib import Path

from pydantic import Field

from mmsub._util.errors import MmsubError
from mmsub.deployment.documents import (
    Document,
    Invitation,
    Proposal,
)
from mmsub.federation.agreement import Agreement, SiteCard


class Register(Document):
    """`revoked` holds the node keys that can never be enrolled again."""

    what = "a coordinator's file: check --folder, or run `mmsub server init`"
    if_damaged = "Restore it from a backup."

    certificate: Path
    key: Path
    sites: dict[str, SiteCard] = Field(default_factory=dict)
    revoked: tuple[str, ...] = ()


class CoordinatorFolder:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.register_file = self.folder / "coordinator.json"
        self.invitation_file = self.folder / "invitation.json"
        self.agreement_file = self.folder / "agreement.json"

    def prior_folder(self, digest: str) -> Path:
        return self.folder / "priors" / digest[:24]

    @property
    def register(self) -> Register:
        return Register.load(self.register_file)

    @property
    def invitation(self) -> Invitation:
        return Invitation.load(self.invitation_file)

    @property
    def agreement(self) -> Agreement:
        if not self.agreement_file.exists():
            step = "add" if not self.register.sites else "propose"
            raise MmsubError(f"{self.folder} has no agreement yet. Run `mmsub server {step}`.")
        return Proposal.load(self.agreement_file).agreement
