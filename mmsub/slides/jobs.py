"""The work on one slide, as a worker does it."""

import hashlib
import shutil
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from mmsub.errors import MmsubError
from mmsub.slides.cache import Entry, Record
from mmsub.slides.settings import GraphSettings, PatchSettings
from mmsub.slides.sources import SlideFile
from mmsub.slides.weights import weights_digest

if TYPE_CHECKING:
    from mmsub.slides.encoding import PatchEncoding
    from mmsub.slides.graphing import Graphing

    Maker: TypeAlias = PatchEncoding | Graphing

_loading = threading.Lock()
_loaded: dict[tuple[str, str, str], "Maker"] = {}


@dataclass(frozen=True)
class Job:
    slide: SlideFile
    entry: Entry
    settings: PatchSettings | GraphSettings
    weights: Path | None
    digest: str
    device: str

    def failure(self, reason: str) -> Record:
        return replace(Record.of(self.slide, self.digest), result=reason)


def run_job(job: Job, threads: int | None = None) -> Record:
    """Prepare one slide. What is wrong with the slide is recorded, and anything else is raised.

    `threads` is given by a process that has only this to do. Dask's workers manage their own.
    """
    from mmsub.slides.survey import Survey

    if not (job.entry.folder.is_dir() and job.slide.path.parent.is_dir()):
        raise MmsubError(
            f"A worker cannot see {job.slide.path.parent} or {job.entry.folder}. Put both on "
            "storage that every worker mounts at the same path."
        )
    maker = _maker(job)
    if threads and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
    record = Record.of(job.slide, job.digest)
    scratch = job.entry.folder / ".partial" / hashlib.sha256(repr(record).encode()).hexdigest()[:32]
    try:
        with job.slide.open() as slide:
            maker.check(slide)
            survey = Survey(slide, job.settings, threads or 1)
            cells, result = maker.write(
                survey,
                job.entry.path(".h5"),
                digest=job.digest,
                threads=threads or 1,
                scratch=scratch,
            )
        survey.save_thumbnail(job.entry.path(".jpg"), cells)
        record = replace(record, used_fallback=slide.used_fallback, failed=False)
        record = replace(record, result=result, notes=tuple(survey.notes()))
    except MmsubError as error:
        record = replace(record, result=str(error))
    except OSError:
        # The cache's disk is full or gone, and every other slide would fail too.
        raise
    except Exception as error:
        return replace(record, result=f"Unexpected {error!r}. Export the slide again, and retry.")
    shutil.rmtree(scratch, ignore_errors=True)
    return record


def _maker(job: Job) -> "Maker":
    """A worker keeps its last network loaded."""
    key = (job.settings.cache_name(), job.digest, job.device)
    with _loading:
        if key not in _loaded:
            _loaded.clear()
            if weights_digest(job.settings, job.weights) != job.digest:
                raise MmsubError(
                    "A worker has other weights than this machine. Name a shared folder as "
                    "weights in the data file."
                )
            if isinstance(job.settings, PatchSettings):
                from mmsub.slides.encoding import PatchEncoding

                _loaded[key] = PatchEncoding(job.settings, job.weights, job.device)
            else:
                from mmsub.slides.graphing import Graphing

                _loaded[key] = Graphing(job.settings, job.weights, job.device)
        return _loaded[key]
