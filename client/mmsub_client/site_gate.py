"""A hospital's part in the run that it approved, whichever node carries the messages."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub.deployment.documents import results_folder
from mmsub.federation.agreement import Agreement
from mmsub.federation.refusal import Code
from mmsub.federation.site import Site
from mmsub.federation.wire import Frames
from mmsub.jobs.base import job_of
from mmsub_client.folder import HospitalFolder, read_local_cohort
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.rules import read_header
from mmsub_client.gate.store import DiskStore, forget_answers


class SiteGate(Gate):
    """A deployed site's gate. It reads the data once, and tells `post` what it is answering."""

    def __init__(self, hospital: HospitalFolder, post: Callable[..., Any] = lambda **status: None):
        agreement = hospital.agreement
        cohort, objections = hospital.examine(agreement)
        if objections:
            raise MmsubError("\n".join(["The approval no longer holds:", *objections]))
        self._post = post
        self._disk = DiskStore(hospital.store_folder)
        super().__init__(
            Site(hospital.profile.name, agreement.study, cohort, folder=hospital.results),
            agreement,
            policy=hospital.policy,
            mask_key=hospital.keys.mask,
            store=self._disk,
        )

    def reply(self, frames: Frames) -> Frames:
        header = read_header(frames)
        number = header.number if header.questions else None
        self._post(stage=header.stage or "roll call", round=number, awaited=[], note="")
        return super().reply(frames)

    def record_refusal(self, code: Code) -> None:
        super().record_refusal(code)
        self._post(note=f"Refused the last round. The coordinator was told: {code.text}")

    def close(self) -> None:
        self._disk.close()


def finish(hospital: HospitalFolder, fingerprint: bytes) -> None:
    """The run is over, so nobody will ask for the stored answers again."""
    agreement = hospital.agreement
    if fingerprint != agreement.fingerprint.encode():
        return
    if (results_folder(hospital.folder, agreement) / "model").is_dir():
        forget_answers(hospital.store_folder, agreement.fingerprint)
    end_mark(hospital, agreement).parent.mkdir(exist_ok=True)
    end_mark(hospital, agreement).touch()


def conclude(hospital: HospitalFolder) -> None:
    """`Gate.conclude` with no gate at hand. The data is read only if work is left."""
    agreement, profile = hospital.agreement, hospital.profile

    def open_site() -> Site:
        held = agreement.sites[profile.name].modalities
        cohort = read_local_cohort(agreement.study, profile.data, held)
        return Site(profile.name, agreement.study, cohort)

    job_of(agreement).conclude(hospital.results, open_site)


def end_mark(hospital: HospitalFolder, agreement: Agreement) -> Path:
    return hospital.folder / "finished" / agreement.fingerprint
