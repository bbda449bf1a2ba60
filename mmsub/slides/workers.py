"""The work on each slide, in local processes or on Dask, so that a crash costs one slide."""

import hashlib
import logging
import math
import os
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from joblib.externals import loky

from mmsub._util.errors import MmsubError
from mmsub._util.extras import require_extras
from mmsub._util.progress import log
from mmsub.slides.cache import Entry, Record
from mmsub.slides.hdf5 import opened
from mmsub.slides.settings import GraphSettings, PatchSettings
from mmsub.slides.sources import SlideFile
from mmsub.slides.weights import weights_digest

if TYPE_CHECKING:
    from mmsub.slides.encoding import PatchEncoding
    from mmsub.slides.graphing import Graphing
    from mmsub.slides.overview import Overview

type Maker = PatchEncoding | Graphing

_loading = threading.Lock()
_loaded: dict[tuple[str, str, str], Maker] = {}
# Each worker holds its own network, which takes about a gigabyte.
_WORKERS_WITH_A_NETWORK, _WORKERS_WITHOUT = 2, 6
_MAX_THREADS_WITHOUT_A_NETWORK = 3
# Threads that spin while they wait would take the cores from those that read the slide.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "0"}
_CRASHED = (
    "The worker died on this slide: the file is damaged, or memory ran out. Try again with "
    "--workers 1, or export the slide again."
)


@dataclass(frozen=True)
class SlideTask:
    slide: SlideFile
    entry: Entry
    settings: PatchSettings | GraphSettings
    weights: Path | None
    digest: str
    device: str

    def usable_record(self, entry: Entry) -> Record | None:
        record = entry.record()
        if record is None or record.failed or record.weights != self.digest:
            return None
        return record if record.describes(self.slide) else None

    def failure(self, reason: str) -> Record:
        return replace(Record.of(self.slide, self.digest), result=reason)


def run_task(task: SlideTask, threads: int | None = None) -> Record:
    """Prepare one slide. What is wrong with the slide is recorded, and anything else is raised.

    `threads` is given by a process that has only this to do. Dask's workers manage their own.
    """
    from mmsub.slides.overview import Overview

    if not (task.entry.folder.is_dir() and task.slide.path.parent.is_dir()):
        raise MmsubError(
            f"A worker cannot see {task.slide.path.parent} or {task.entry.folder}. Put both on "
            "storage that every worker mounts at the same path."
        )
    maker = _maker(task)
    if threads and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
    record = Record.of(task.slide, task.digest)
    scratch = (
        task.entry.folder / ".partial" / hashlib.sha256(repr(record).encode()).hexdigest()[:32]
    )
    try:
        with task.slide.open() as slide:
            maker.check(slide)
            overview = Overview(slide, task.settings, threads or 1)
            record = replace(record, used_fallback=slide.used_fallback, origin=slide.origin)
            record = _prepared(task, maker, overview, record, threads or 1, scratch)
    except MmsubError as error:
        record = replace(record, result=str(error))
    except OSError:
        # The cache's disk is full or gone, and every other slide would fail too.
        raise
    except Exception as error:
        return replace(record, result=f"Unexpected {error!r}. Export the slide again, and retry.")
    shutil.rmtree(scratch, ignore_errors=True)
    return record


def _prepared(
    task: SlideTask, maker: Maker, overview: Overview, record: Record, threads: int, scratch: Path
) -> Record:
    """A slide that is refused gets a thumbnail too, so that a person can judge the refusal."""
    from mmsub.slides.quality import check_quality

    quality, cells = check_quality(overview), np.empty((0, 2), int)
    record = replace(record, sharpness=quality.sharpness, eosin=quality.eosin)
    notes = quality.notes
    try:
        if quality.refusal:
            if not task.slide.accepted:
                raise MmsubError(quality.refusal)
            record = replace(record, overruled=True)
            notes = (f"It is accepted by the data file, against this: {quality.refusal}",)
            if quality.is_blurred or not overview.has_tissue():
                overview.take_ink_for_tissue()
        if kept := _first_result(task, maker, overview):
            record = replace(record, failed=False, result=kept.result, kept_in=kept.kept_in)
            return replace(record, notes=tuple(dict.fromkeys((*kept.notes, *notes))))
        cells, result = maker.write(
            overview, task.entry.path(".h5"), digest=task.digest, threads=threads, scratch=scratch
        )
        record = replace(record, failed=False, result=result, notes=(*overview.notes(), *notes))
    except MmsubError as error:
        record = replace(record, result=str(error))
    overview.save_thumbnail(task.entry.path(".jpg"), cells)
    return record


def _first_result(task: SlideTask, maker: Maker, overview: Overview) -> Record | None:
    """What the first preparation left in the cache, if this one would only make it again."""
    slide, name = overview.slide, task.settings.first_preparation().cache_name()
    entry = Entry(task.entry.folder.with_name(name), task.entry.name)
    record = task.usable_record(entry)
    is_same = slide.is_plain and overview.glass is None and maker.matches_first_preparation()
    if record is None or not is_same:
        return None
    with opened(entry.path(".h5")) as file:
        scale = h5py.Group(file).attrs["microns_per_pixel"]
    if not math.isclose(scale, slide.microns_per_pixel, rel_tol=1e-6):
        return None
    return replace(record, kept_in=name)


def _maker(task: SlideTask) -> Maker:
    """A worker keeps its last network loaded."""
    key = (task.settings.cache_name(), task.digest, task.device)
    with _loading:
        if key not in _loaded:
            _loaded.clear()
            if weights_digest(task.settings, task.weights) != task.digest:
                raise MmsubError(
                    "A worker has other weights than this machine. Name a shared folder as "
                    "weights in the data file."
                )
            if isinstance(task.settings, PatchSettings):
                from mmsub.slides.encoding import PatchEncoding

                _loaded[key] = PatchEncoding(task.settings, task.weights, task.device)
            else:
                from mmsub.slides.graphing import Graphing

                _loaded[key] = Graphing(task.settings, task.weights, task.device)
        return _loaded[key]


def run_locally(
    tasks: Sequence[SlideTask], workers: int | None
) -> Generator[tuple[SlideTask, Record]]:
    """Each worker is a pool of its own, so that it is clear which slide brought one down."""
    workers, threads = share_cores(tasks, workers)
    waiting = deque(tasks)
    running: dict[Future[Record], tuple[SlideTask, Any]] = {}
    pools: list[Any] = []

    def start_next(pool: Any = None) -> None:
        if not waiting:
            return
        if pool is None:
            pools.append(pool := new_worker())
        task = waiting.popleft()
        running[pool.submit(run_task, task, threads)] = task, pool

    try:
        for _ in range(workers):
            start_next()
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, pool = running.pop(future)
                try:
                    record = future.result()
                except loky.process_executor.TerminatedWorkerError:
                    record, pool = task.failure(_CRASHED), None
                start_next(pool)
                yield task, record
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


def share_cores(tasks: Sequence[SlideTask], workers: int | None) -> tuple[int, int]:
    """How many workers there are, and how many threads each has."""
    cores, has_network = loky.cpu_count(), bool(tasks[0].digest)
    usual = min(cores, _WORKERS_WITH_A_NETWORK if has_network else _WORKERS_WITHOUT)
    workers = min(workers or usual, len(tasks))
    threads = max(cores // workers, 1)
    return workers, threads if has_network else min(threads, _MAX_THREADS_WITHOUT_A_NETWORK)


def new_worker() -> Any:
    arguments = (os.getpid(), log.getEffectiveLevel())
    return loky.ProcessPoolExecutor(
        1, initializer=_start_worker, initargs=arguments, env=_ENVIRONMENT
    )


def _start_worker(parent: int, log_level: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    log.addHandler(logging.StreamHandler())
    log.setLevel(log_level)
    log.propagate = False


def run_on_dask(tasks: Sequence[SlideTask], scheduler: Any) -> Generator[tuple[SlideTask, Record]]:
    """`scheduler` is an address or a `distributed.Client`."""
    require_extras("A Dask cluster", "dask")
    import distributed

    with ExitStack() as stack:
        client = scheduler
        if isinstance(scheduler, str):
            try:
                client = distributed.Client(scheduler, timeout=10, set_as_default=False)
            except (OSError, ValueError) as error:
                raise MmsubError(
                    f"Cannot reach a Dask scheduler at {scheduler} ({error}). Check the address."
                ) from None
            stack.enter_context(client)
        if not client.nthreads():
            log.info("Waiting for the Dask cluster to start a worker.")
        futures = {client.submit(run_task, task, pure=False): task for task in tasks}
        stack.callback(client.cancel, list(futures))
        for future in distributed.as_completed(futures, loop=client.loop):
            task = futures[future]
            try:
                record = future.result()
            except distributed.KilledWorker:
                record = task.failure(_CRASHED)
            yield task, record
