"""Preparing a data file's slides once, so that training and prediction can use the cache."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from mmsub._util.errors import MmsubError
from mmsub._util.files import write_csv
from mmsub._util.progress import log, progress
from mmsub.data.data_file import DataLike, load_data
from mmsub.data.loading import read_patient_ids
from mmsub.readers.reading import PatientIds
from mmsub.slides.cache import Entry, Record
from mmsub.slides.encoders import PATHOLOGY_ENCODERS
from mmsub.slides.settings import GraphSettings, PatchSettings, require_slides_extra
from mmsub.slides.sources import SlideSource
from mmsub.slides.thumbnails import Outcome, write_thumbnails
from mmsub.slides.weights import weights_digest
from mmsub.slides.workers import SlideTask, run_locally, run_on_dask
from mmsub.study import StudyLike, load_study

_LEFT_OUT = "Not a primary tumour, or ignored by the data file."


def prepare_slides(
    study: StudyLike,
    data: DataLike,
    *,
    workers: int | None = None,
    scheduler: Any = None,
    overrides: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Make the patch features and graphs that the cache lacks, and retry slides that failed.

    Args:
        workers: How many local processes. By default, up to two with a network and six without.
        scheduler: A Dask scheduler's address or a `distributed.Client`, instead of local processes.
        overrides: Dotted keys of the study, with their new values.

    Returns:
        A row for each modality and file: `modality`, `slide`, `patient_id`, `status` (prepared,
        cached, failed or left out), `detail` (what was made, or why not), `thumbnail`, and
        `report`, the CSV file that holds these rows. The page of thumbnails lies beside it.
    """
    study = load_study(study, overrides)
    data = load_data(data, study)
    sources = {
        name: source
        for name, source in data.modalities.items()
        if isinstance(source, SlideSource) and source.slides and not source.ready
    }
    if not sources:
        raise MmsubError(
            "The data file names no slides to prepare. Under an image or graph modality of the "
            "study, write `slides: FOLDER`. Ready features and graphs need no preparing."
        )
    require_slides_extra()
    ids = read_patient_ids(data)
    # Every folder and download is checked before hours are spent on the first modality.
    plans = {
        name: _plan(study.modalities[name], source, data.device or study.device)
        for name, source in sources.items()
    }
    tables = [_prepare(name, *plan, ids, workers, scheduler) for name, plan in plans.items()]
    return pd.concat(tables, ignore_index=True)


def _plan(modality: Any, source: SlideSource, device: str) -> tuple[list[SlideTask], list[Outcome]]:
    """A task for each slide, and the outcome of each file that is none."""
    kind = PatchSettings if isinstance(modality, PatchSettings) else GraphSettings
    settings, listing = kind.of(modality), source.listing()
    files = source.slide_files(settings, listing)
    named = PATHOLOGY_ENCODERS.get(getattr(settings, "encoder", ""))
    if named and named.patch_microns != settings.patch_microns:
        log.warning(
            "%s was trained on patches of %g µm, and the study has patch_microns: %g.",
            *(modality.encoder, named.patch_microns, settings.patch_microns),
        )
    weights = source.weights and source.weights.absolute()
    folder = source.cache.absolute() / settings.cache_name()
    digest = weights_digest(settings, weights)
    others = [
        Outcome(_printable(os.path.relpath(path, source.slides)), None, "left out", reason)
        for path, reason in listing.left_out.items()
    ]
    tasks = [
        SlideTask(
            replace(f, path=f.path.absolute()),
            Entry(folder, name),
            settings,
            weights,
            digest,
            device,
        )
        for name, f in files.items()
    ]
    return tasks, others


def _prepare(
    modality: str,
    tasks: list[SlideTask],
    others: list[Outcome],
    ids: PatientIds,
    workers: int | None,
    scheduler: Any,
) -> pd.DataFrame:
    folder = tasks[0].entry.folder
    patients = {task.entry.name: ids.patient_of(task.entry.name) for task in tasks}
    results: dict[str, tuple[str, Record]] = {}
    with _locked(folder):
        pending = []
        for task in (task for task in tasks if patients[task.entry.name] is not None):
            if record := task.usable_record(task.entry):
                results[task.entry.name] = "cached", record
            else:
                task.entry.queue()
                pending.append(task)
        if pending:
            runs = run_on_dask(pending, scheduler) if scheduler else run_locally(pending, workers)
            with closing(runs), progress(f"Slides for {modality}", len(pending)) as advance:
                for task, record in runs:
                    task.entry.finish(record)
                    results[task.entry.name] = "cached" if record.kept_in else "prepared", record
                    advance()
        outcomes = [
            _outcome(task, patients[task.entry.name], *results.get(task.entry.name, ("left out",)))
            for task in tasks
        ] + others
        table = pd.DataFrame(
            [
                (modality, o.slide, o.patient_id, o.status, o.detail, str(o.thumbnail or ""))
                for o in outcomes
            ],
            columns=["modality", "slide", "patient_id", "status", "detail", "thumbnail"],
        )
        write_csv(folder / "slides.csv", table)
        write_thumbnails(folder, modality, outcomes)
        if not (table.status == "failed").any():
            shutil.rmtree(folder / ".partial", ignore_errors=True)
    return table.assign(report=str(folder / "slides.csv"))


def _outcome(
    task: SlideTask, patient: str | None, status: str, record: Record | None = None
) -> Outcome:
    file, name = task.slide.path.name, task.entry.name
    # A DICOM slide goes by the name of its folder.
    shown = file if file.startswith(f"{name}.") else name
    if record is None:
        return Outcome(shown, patient, status, _LEFT_OUT)
    picture = task.entry.output(".jpg", record)
    thumbnail = picture if picture.is_file() else None
    if record.failed:
        return Outcome(shown, patient, "failed", record.result, thumbnail, record)
    detail = " ".join([f"{record.result}.", *record.notes])
    return Outcome(shown, patient, status, detail, thumbnail, record)


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise MmsubError(f"Another `mmsub slides` is writing to {folder}. Wait for it.") from None
    except OSError as error:
        raise MmsubError(
            f"Cannot write to {folder}: {error.strerror}. Name another cache in the data file."
        ) from None
    with lock:
        yield
