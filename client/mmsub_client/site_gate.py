"""A hospital's part in a run that it approved, whichever node carries the messages."""

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub.deployment.documents import results_folder
from mmsub.deployment.farewell import Farewell
from mmsub.deployment.status import now
from mmsub.federation.agreement import Agreement
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.federation.wire import Frames
from mmsub.jobs.base import job_of
from mmsub.jobs.train.delivery import check_reused
from mmsub.learning.base import model_of
from mmsub_client.folder import Ending, HospitalFolder, data_stamp, read_local_cohort
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.rules import check_sites, may_go_on, read_header
from mmsub_client.gate.store import DiskStore, StoreError, drop_other_answers, save_ledger
from mmsub_client.machine import check_device

_DISK_FAULTS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}


class SiteGate(Gate):
    """A deployed site's gate. It reads the data once, and tells `post` what it is answering.

    It opens only with the study's device and weights at hand. Without a `fingerprint`, it is for
    the agreement that was approved last.
    """

    def __init__(
        self,
        hospital: HospitalFolder,
        fingerprint: str | None = None,
        post: Callable[..., Any] = lambda **status: None,
    ) -> None:
        approval, profile = hospital.approval(fingerprint), hospital.profile
        agreement, study = approval.agreement, approval.agreement.study
        self._stamp = data_stamp(study, profile.data)
        cohort, objections = hospital.examine(agreement)
        if objections:
            raise MmsubError("\n".join(["The approval no longer holds:", *objections]))
        if agreement.uses_models:
            check_device(study, profile.data, approved_with_gpu=approval.with_gpu)
            for name, inputs in cohort.inputs.items():
                model_of(study, name).fetch_weights(name, inputs.weights, study)
        self._hospital, self._post = hospital, post
        self.disk = DiskStore(hospital.store_folder)
        drop_other_answers(hospital.store_folder, hospital.unfinished)
        super().__init__(
            Site(profile.name, study, cohort, folder=results_folder(hospital.folder, agreement)),
            agreement,
            policy=hospital.policy,
            mask_key=hospital.keys.mask,
            store=self.disk,
        )

    @property
    def is_current(self) -> bool:
        """Whether it has today's policy, and today's patients or those that the run began with."""
        run = self.disk.ledger.latest(self.agreement.fingerprint)
        if self.policy != self._hospital.policy:
            return False
        if run and run.data == self.site.cohort.digest:
            return True
        return self._stamp == data_stamp(self.site.study, self._hospital.profile.data)

    def reply(self, frames: Frames) -> Frames:
        header = read_header(frames)
        number = header.number if header.questions else None
        stage, fingerprint = header.stage or "roll call", self.agreement.fingerprint
        self._post(agreement=fingerprint, stage=stage, round=number, awaited=[], note="")
        if header.agreement == self.agreement.fingerprint:
            run = self.disk.ledger.latest(header.agreement)
            known = run and may_go_on(header.sites, self.site.name, self.agreement, run)
            if header.number > (run.rounds if run and known else 0):
                data = self.site.cohort.digest
                _note_gap(self.disk, self.agreement, self.site.name, header.sites, data)
                raise Refusal(Code.BEHIND)
        try:
            return super().reply(frames)
        except OSError as error:
            if error.errno in _DISK_FAULTS:
                raise _cannot_write(self._hospital.folder, error) from None
            raise

    def record_refusal(self, code: Code) -> None:
        super().record_refusal(code)
        self._post(note=f"Refused the last round. The coordinator was told: {code.text}")

    def close(self) -> None:
        self.disk.close()


def finish(hospital: HospitalFolder, store: DiskStore, frames: Frames) -> Agreement:
    """End a run, but only with its model on disk: until then, ask for it."""
    farewell = Farewell.model_validate_json(bytes(frames[0]))
    if (fingerprint := farewell.agreement) not in hospital.approved:
        raise Refusal(Code.NOT_APPROVED)
    agreement, name = hospital.approval(fingerprint).agreement, hospital.profile.name
    end_mark, sites = hospital.end_mark_of(fingerprint), list(farewell.sites)
    run = store.ledger.latest(fingerprint)
    if farewell.rounds > (run.rounds if run and may_go_on(sites, name, agreement, run) else 0):
        _note_gap(store, agreement, name, sites, "")
    try:
        model = hospital.model_of(agreement)
        # Once a run is over, no other model can take the place of its own.
        is_whole = model and (end_mark.exists() or farewell.describes(model))
        if agreement.gives_model and not is_whole:
            if len(frames) == 1:
                raise Refusal(Code.MISSING_BUNDLE)
            model = farewell.model_in(frames, agreement.study)
            check_reused(model.modalities, agreement)
            model.save(results_folder(hospital.folder, agreement) / "model")
        store.forget(fingerprint)
        save_ledger(hospital.store_folder, store.ledger)
        if not end_mark.exists():
            took_part = tuple(site for site in agreement.sites if site in farewell.contributors)
            Ending(date=now(), sites=took_part).save(end_mark)
        hospital.want(fingerprint, False)
    except OSError as error:
        raise _cannot_write(hospital.folder, error) from None
    return agreement


def _cannot_write(folder: Path, error: OSError) -> StoreError:
    return StoreError(
        f"Cannot write in {folder}: {error}. Free some space or fix the disk, and start the node "
        "again."
    )


def conclude(hospital: HospitalFolder, agreement: Agreement, site: Site | None = None) -> None:
    """The site's own work after a run. Without `site`, the data is read only if work is left."""

    def open_site() -> Site:
        profile = hospital.profile
        held = agreement.sites[profile.name].modalities
        cohort = read_local_cohort(agreement.study, profile.data, hospital.policy, held)
        return Site(profile.name, agreement.study, cohort)

    results = results_folder(hospital.folder, agreement)
    job_of(agreement).conclude(agreement, results, lambda: site or open_site())


def _note_gap(
    store: DiskStore, agreement: Agreement, site: str, sites: list[str], data: str
) -> None:
    """The coordinator's word can only raise what is spent, and only to what was approved."""
    run = store.ledger.latest(agreement.fingerprint)
    if run and may_go_on(sites, site, agreement, run):
        sites = run.sites
    check_sites(sites, site, agreement, run)
    store.ledger.charge_in_full(agreement, sites, data)
    subject = {"study": agreement.study.name, "agreement": agreement.fingerprint}
    store.record(lambda: {**subject, "event": "gap"})
