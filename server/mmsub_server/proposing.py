"""From what a coordinator asks for to an agreement in its queue of jobs."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.check_in import MAX_PROPOSAL_BYTES
from mmsub.deployment.documents import ID_LENGTH, Proposal
from mmsub.deployment.status import is_running
from mmsub.federation.agreement import TRAIN, VALIDATE, Agreement, Roster
from mmsub.jobs.base import Plan
from mmsub.jobs.train.checks import note_left_out
from mmsub.jobs.train.prior import as_prior
from mmsub.jobs.train.stages import reused_digests
from mmsub.privacy.expectation import DEFAULT_EPSILON
from mmsub.settings import parse_settings, unknown_name
from mmsub.study import Study, StudyLike, load_study
from mmsub.trained.model_folder import load_model
from mmsub.trained.run_state import load_earlier
from mmsub_server.folder import CoordinatorFolder, Entry
from mmsub_server.work import check_roster

_EPSILON = "privacy.epsilon"


def propose(
    coordinator: CoordinatorFolder,
    study: StudyLike | None,
    *,
    job: str,
    overrides: Mapping[str, Any],
    again: bool,
    start_from: Path | str | None,
    prior: Path | str | None,
    model: Path | str | None,
) -> Agreement:
    """See `Coordinator.propose`."""
    if job not in DEFAULT_EPSILON:
        raise MmsubError(f"--job: {unknown_name('job', job, list(DEFAULT_EPSILON))}")
    if job != TRAIN and (start_from or prior):
        raise MmsubError("--from and --prior are for --job train. Leave them out.")
    if (job == VALIDATE) != bool(model) or (model and study is not None):
        raise MmsubError("To validate, give --job validate and --model MODEL, and no study.")
    sites, invitation = coordinator.register.sites, coordinator.invitation
    if not sites:
        raise MmsubError("No site is enrolled. Run `mmsub server add` on their cards.")
    current = None
    # There may be none yet, or only a damaged one.
    with suppress(MmsubError):
        current = coordinator.agreement
    repeated = current if again and current and current.job == job == TRAIN else None
    values: dict[str, Any] = {"job": job, "sites": sites, "nonce": secrets.token_hex(16)}

    # The study that the next proposal starts from, with a training's privacy.
    kept = (repeated or invitation).study
    if model:
        finished = load_model(model)
        own = finished.study.model_copy(update={"privacy": kept.privacy})
        if others := [key for key in overrides if not key.startswith("privacy.")]:
            raise MmsubError(f"--set {others[0]}: a finished model's study stays as it is.")
        chosen = _for_job(own, job, overrides)
        values["reused"] = {name: bundle.digest for name, bundle in finished.modalities.items()}
        values["model"] = finished.digest
    elif job == TRAIN:
        kept = chosen = deployed_study(kept if study is None else study, overrides)
    else:
        shared = {key: value for key, value in overrides.items() if key != _EPSILON}
        kept = deployed_study(kept if study is None else study, shared)
        chosen = _for_job(kept, job, overrides)
    if start_from:
        start_from = Path(start_from).absolute()
        values["reused"] = reused_digests(load_earlier(start_from, chosen))
    if prior is None and repeated and repeated.prior:
        prior = coordinator.prior_folder(repeated.prior)
    if prior is not None:
        public = load_model(prior)
        values["prior"] = digest = as_prior(public, chosen).digest
        public.save(coordinator.prior_folder(digest))
    agreement = parse_settings(Agreement, {"study": chosen, **values}, origin="The agreement")
    _check(agreement)

    entries = coordinator.entries()
    same = None if again else _already_proposed(coordinator, agreement, entries, current)
    if same:
        agreement = same
    else:
        if model:
            finished.save(coordinator.validated_folder(finished.digest))
        _make_room(coordinator, agreement, entries)
        proposed = datetime.now().astimezone().isoformat(" ")
        entry = Entry(
            agreement=agreement, proposed=proposed, start_from=start_from and Path(start_from)
        )
        entry.save(coordinator.entry_file(agreement.fingerprint))
    if agreement is not current:
        invitation.model_copy(update={"study": kept}).save(coordinator.invitation_file)
        Proposal(agreement=agreement).save(coordinator.agreement_file)
    return agreement


def deployed_study(study: StudyLike, overrides: Mapping[str, Any] | None) -> Study:
    """Sites require differential privacy by default, so only a stated `null` goes without."""
    loaded, default = load_study(study, overrides), DEFAULT_EPSILON[TRAIN]
    # Overriding a `Study` states all of its keys, so ask the original.
    original = study if isinstance(study, Study) else loaded
    if "epsilon" in original.privacy.model_fields_set or _EPSILON in (overrides or {}):
        return loaded
    if loaded.privacy.epsilon is None:
        log.info("The study states no privacy.epsilon, so a training gets %g.", default)
    return load_study(loaded, {_EPSILON: loaded.privacy.epsilon or default})


def _for_job(study: Study, job: str, overrides: Mapping[str, Any]) -> Study:
    """A study's epsilon is its training's. Another job takes less, unless it is told otherwise."""
    epsilon = study.privacy.epsilon and min(study.privacy.epsilon, DEFAULT_EPSILON[job])
    return load_study(study, {_EPSILON: epsilon, **overrides})


def _check(agreement: Agreement) -> None:
    """What the sites would refuse."""
    held = check_roster(agreement, Roster(agreement))
    if agreement.job == TRAIN:
        note_left_out(agreement.study, held)
    if agreement.study.privacy.epsilon is not None:
        Plan(agreement).job.releases(agreement.study, held)
    if len(Proposal(agreement=agreement).model_dump_json().encode()) > MAX_PROPOSAL_BYTES:
        log.warning(
            "The agreement is over %d MB, so nodes refuse it. Hand it over as a file, for `run`.",
            MAX_PROPOSAL_BYTES >> 20,
        )


def _already_proposed(
    coordinator: CoordinatorFolder,
    agreement: Agreement,
    entries: Mapping[str, Entry],
    current: Agreement | None,
) -> Agreement | None:
    """With the same terms: the last one, or one that is open."""
    terms = agreement.model_dump(exclude={"nonce"})
    for fingerprint, entry in reversed([*entries.items()]):
        if entry.withdrawn or entry.agreement.model_dump(exclude={"nonce"}) != terms:
            continue
        if current and fingerprint == current.fingerprint:
            return current
        if not coordinator.milestones(fingerprint).written:
            return entry.agreement
    return None


def _make_room(
    coordinator: CoordinatorFolder, agreement: Agreement, entries: Mapping[str, Entry]
) -> None:
    """A new proposal corrects one like it that no site has been sent."""
    for fingerprint, entry in entries.items():
        path, earlier = coordinator.entry_file(fingerprint), entry.agreement
        is_like = (earlier.job, earlier.study.name) == (agreement.job, agreement.study.name)
        is_sent = (
            is_running(coordinator.folder) or coordinator.milestones_file(fingerprint).exists()
        )
        if is_like and not is_sent and earlier.job != VALIDATE:
            log.info("This takes the place of %s.", fingerprint[:ID_LENGTH])
            path.unlink(missing_ok=True)
        elif not path.exists():
            entry.save(path)
