"""Reading a large copy-number table: all of mmsub's reading, against parsing alone by each peer.

mmsub's time includes finding the encoding and the layout, matching genes and patients, testing that
the values are copy number, and making the features. A peer is told the delimiter and that the calls
are int8, and uses every core that it can. Each reading is a new process, timed after its imports.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks._timing import against_the_quickest
from mmsub._util.arrays import Integers
from mmsub.data.loading import read_cohort
from mmsub.modalities.cnv import Cnv
from mmsub.study import load_study

_CALLS = np.array([-2, -1, 0, 1, 2], dtype=np.int8)
_SHARES = [0.01, 0.22, 0.55, 0.2, 0.02]
_GENES_PER_SEGMENT = 200
_ARROW_BLOCK_BYTES = 32 << 20


def write_table(path: Path, genes: int, samples: int) -> int:
    """cBioPortal's layout, with calls in segments. Return the sum of the known genes' calls."""
    random = np.random.default_rng(0)
    known = Cnv.gene_symbols()
    spelled = np.array([b"\t%d" % call for call in _CALLS], dtype="S3")
    states = random.choice(len(_CALLS), samples, p=_SHARES)
    total = 0
    with path.open("wb") as file:
        file.write("\t".join(["Hugo_Symbol", *(f"S{n:05}" for n in range(samples))]).encode())
        for gene in range(genes):
            changed = random.integers(samples, size=max(1, samples // _GENES_PER_SEGMENT))
            states[changed] = random.choice(len(_CALLS), len(changed), p=_SHARES)
            name = known[gene] if gene < len(known) else f"NONCODING{gene}"
            total += int(_CALLS[states].sum()) if gene < len(known) else 0
            file.write(b"\n" + name.encode() + spelled[states].tobytes().translate(None, b"\0"))
        file.write(b"\n")
    return total


def _samples(path: Path) -> list[str]:
    with path.open() as file:
        return file.readline().split()[1:]


def _mmsub(path: Path) -> tuple[float, Iterable[Integers]]:
    start = time.perf_counter()
    study = load_study({"classes": ["a", "b"], "modalities": {"cnv": {"genes": ["ERBB2"]}}})
    cohort = read_cohort(study, {"modalities": {"cnv": {"path": path}}}, for_training=False)
    return time.perf_counter() - start, cohort.inputs["cnv"].details


def _numpy(path: Path) -> tuple[float, Iterable[Integers]]:
    start = time.perf_counter()
    row = np.dtype([("gene", "U32"), ("calls", np.int8, len(_samples(path)))])
    table = np.loadtxt(path, row, delimiter="\t", skiprows=1, comments=None, encoding="latin1")
    return time.perf_counter() - start, table["calls"].T


def _pyarrow(path: Path) -> tuple[float, Iterable[Integers]]:
    import pyarrow as pa
    from pyarrow import csv

    start = time.perf_counter()
    table = csv.read_csv(
        path,
        # With the default of 1 MB, a block of so wide a table has only a few rows.
        csv.ReadOptions(block_size=_ARROW_BLOCK_BYTES),
        csv.ParseOptions(delimiter="\t", quote_char=False),
        csv.ConvertOptions(
            column_types=dict.fromkeys(_samples(path), pa.int8()), null_values=[], check_utf8=False
        ),
    )
    return time.perf_counter() - start, (column.to_numpy() for column in table.columns[1:])


def _polars(path: Path) -> tuple[float, Iterable[Integers]]:
    import polars as pl

    start = time.perf_counter()
    schema = {"Hugo_Symbol": pl.String, **dict.fromkeys(_samples(path), pl.Int8)}
    table = pl.read_csv(path, separator="\t", quote_char=None, schema=schema)
    return time.perf_counter() - start, (column.to_numpy() for column in table.get_columns()[1:])


_READERS = {"mmsub": _mmsub, "numpy": _numpy, "pyarrow": _pyarrow, "polars": _polars}


def _measure(read: Callable[[Path], Any], path: Path, expected: int) -> tuple[float, int]:
    """A reader gives its seconds and each sample's calls. This gives seconds and peak megabytes."""
    seconds, samples = read(path)
    # Unlike getrusage, this does not start from the parent's peak.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    known = len(Cnv.gene_symbols())
    if sum(int(calls[:known].sum()) for calls in samples) != expected:
        raise RuntimeError(f"{read.__name__} read other calls than were written")
    return seconds, int(peak[0]) >> 10


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks tables", description=__doc__)
    parser.add_argument("--genes", type=int, default=25_000)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args(arguments)
    if options.genes < len(Cnv.gene_symbols()):
        parser.error(f"--genes must be at least {len(Cnv.gene_symbols())}")
    times: dict[str, list[float]] = {name: [] for name in _READERS}
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data_cna.txt"
        expected = write_table(path, options.genes, options.samples)
        size = path.stat().st_size >> 20
        for name, read in [*_READERS.items()] * options.turns:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peaks[name] = process.submit(_measure, read, path, expected).result()
            times[name].append(seconds)
            print(f"{name}: {seconds:.2f} s", flush=True)
    medians = {name: round(statistics.median(own), 2) for name, own in times.items()}
    sizes = {"file_megabytes": size, "peak_megabytes": peaks}
    return vars(options) | sizes | against_the_quickest(medians)
