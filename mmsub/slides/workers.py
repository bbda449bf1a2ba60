"""Running jobs in local processes or on a Dask cluster, so that a crash costs only one slide."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from joblib.externals import loky

from mmsub.errors import MmsubError
from mmsub.progress import log
from mmsub.slides.cache import Record
from mmsub.slides.jobs import Job, run_job

# Each worker holds its own network, which takes about a gigabyte.
_WORKERS_WITH_A_NETWORK, _WORKERS_WITHOUT = 2, 6
_MAX_THREADS_WITHOUT_A_NETWORK = 3
# Threads that spin while they wait would take the cores from those that read the slide.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "0"}
_CRASHED = (
    "The worker died on this slide: the file is damaged, or memory ran out. Try again with "
    "--workers 1, or export the slide again."
)


def run_locally(
    jobs: Sequence[Job], workers: int | None
) -> Generator[tuple[Job, Record], None, None]:
    """Each worker is a pool of its own, so that it is clear which slide brought one down."""
    cores, has_network = loky.cpu_count(), bool(jobs[0].digest)
    usual = min(cores, _WORKERS_WITH_A_NETWORK if has_network else _WORKERS_WITHOUT)
    workers = min(workers or usual, len(jobs))
    threads = max(cores // workers, 1)
    threads = threads if has_network else min(threads, _MAX_THREADS_WITHOUT_A_NETWORK)
    waiting = deque(jobs)
    running: dict[Future[Record], tuple[Job, Any]] = {}
    pools: list[Any] = []

    def start_next(pool: Any = None) -> None:
        if not waiting:
            return
        if pool is None:
            arguments = (os.getpid(), log.getEffectiveLevel())
            pool = loky.ProcessPoolExecutor(
                1, initializer=_start_worker, initargs=arguments, env=_ENVIRONMENT
            )
            pools.append(pool)
        job = waiting.popleft()
        running[pool.submit(run_job, job, threads)] = job, pool

    try:
        for _ in range(workers):
            start_next()
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, pool = running.pop(future)
                try:
                    record = future.result()
                except loky.process_executor.TerminatedWorkerError:
                    record, pool = job.failure(_CRASHED), None
                start_next(pool)
                yield job, record
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


def _start_worker(parent: int, log_level: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    log.addHandler(logging.StreamHandler())
    log.setLevel(log_level)
    log.propagate = False


def run_on_dask(jobs: Sequence[Job], scheduler: Any) -> Generator[tuple[Job, Record], None, None]:
    """`scheduler` is an address or a `distributed.Client`."""
    if find_spec("distributed") is None:
        raise MmsubError("A Dask cluster needs an extra. In mmsub's folder: pip install '.[dask]'")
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
        futures = {client.submit(run_job, job, pure=False): job for job in jobs}
        stack.callback(client.cancel, list(futures))
        for future in distributed.as_completed(futures, loop=client.loop):
            job = futures[future]
            try:
                record = future.result()
            except distributed.KilledWorker:
                record = job.failure(_CRASHED)
            yield job, record
