"""A hospital's part in the run that it approved, whichever node carries the messages."""

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub._util.files import write_durably
from mmsub.deployment.farewell import Farewell
from mmsub.federation.agreement import Agreement
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.federation.wire import Frames
from mmsub.jobs.base import job_of
from mmsub_client.folder import HospitalFolder, read_local_cohort
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.rules import check_sites, read_header
from mmsub_client.gate.store import DiskStore, StoreError, drop_other_answers, save_ledger

_DISK_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}


class SiteGate(Gate):
    """A deployed site's gate. It reads the data once, and tells `post` what it is answering."""

    def __init__(self, hospital: HospitalFolder, post: Callable[..., Any] = lambda **status: None):
        agreement = hospital.agreement
        cohort, objections = hospital.examine(agreement)
        if objections:
            raise MmsubError("\n".join(["The approval no longer holds:", *objections]))
        self._post, self._folder = post, hospital.folder
        self.disk = DiskStore(hospital.store_folder)
        drop_other_answers(hospital.store_folder, agreement.fingerprint)
        super().__init__(
            Site(hospital.profile.name, agreement.study, cohort, folder=hospital.results),
            agreement,
            policy=hospital.policy,
            mask_key=hospital.keys.mask,
            store=self.disk,
        )

    def reply(self, frames: Frames) -> Frames:
        header = read_header(frames)
        number = header.number if header.questions else None
        self._post(stage=header.stage or "roll call", round=number, awaited=[], note="")
        if header.agreement == self.agreement.fingerprint:
            run = self.disk.ledger.latest(header.agreement)
            if header.number > (run.rounds if run and run.sites == header.sites else 0):
                data = self.site.cohort.digest
                _note_gap(self.disk, self.agreement, self.site.name, header.sites, data)
                raise Refusal(Code.BEHIND)
        try:
            return super().reply(frames)
        except OSError as error:
            if error.errno in _DISK_FAULTS:
                raise _cannot_write(self._folder, error) from None
            raise

    def record_refusal(self, code: Code) -> None:
        super().record_refusal(code)
        self._post(note=f"Refused the last round. The coordinator was told: {code.text}")

    def close(self) -> None:
        self.disk.close()


def finish(hospital: HospitalFolder, store: DiskStore, frames: Frames) -> None:
    """End the run, but only with its model on disk: until then, ask for it."""
    agreement, farewell = hospital.agreement, Farewell.model_validate_json(frames[0])
    if farewell.agreement != agreement.fingerprint:
        raise Refusal(Code.NOT_APPROVED)
    run = store.ledger.latest(agreement.fingerprint)
    sites = list(farewell.sites)
    if run is None or run.sites != sites or run.rounds < farewell.rounds:
        _note_gap(store, agreement, hospital.profile.name, sites, "")
    try:
        if not ((model := hospital.model) and farewell.describes(model)):
            if len(frames) == 1:
                raise Refusal(Code.MISSING_BUNDLE)
            farewell.model_in(frames, agreement.study).save(hospital.results / "model")
        store.forget(agreement.fingerprint)
        save_ledger(hospital.store_folder, store.ledger)
        write_durably(hospital.end_mark, b"")
    except OSError as error:
        raise _cannot_write(hospital.folder, error) from None


def _cannot_write(folder: Path, error: OSError) -> StoreError:
    return StoreError(
        f"Cannot write in {folder}: {error}. Free some space or mend the disk, and start the node "
        "again."
    )


def conclude(hospital: HospitalFolder) -> None:
    """`Gate.conclude` with no gate at hand. The data is read only if work is left."""
    agreement, profile = hospital.agreement, hospital.profile

    def open_site() -> Site:
        held = agreement.sites[profile.name].modalities
        cohort = read_local_cohort(agreement.study, profile.data, hospital.policy, held)
        return Site(profile.name, agreement.study, cohort)

    job_of(agreement).conclude(agreement, hospital.results, open_site)


def _note_gap(
    store: DiskStore, agreement: Agreement, site: str, sites: list[str], data: str
) -> None:
    """The coordinator's word can only raise what is spent, and only to what was approved."""
    check_sites(sites, site, agreement, store.ledger.latest(agreement.fingerprint))
    store.ledger.charge_in_full(agreement, sites, data)
    subject = {"study": agreement.study.name, "agreement": agreement.fingerprint}
    store.record(lambda: {**subject, "event": "gap"})
