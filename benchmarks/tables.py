"""Reading a large copy-number table: all of mmsub's reading against `pandas.read_csv` alone."""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from mmsub.data.loading import read_cohort
from mmsub.modalities.cnv import Cnv
from mmsub.study import load_study

_CALLS = np.array([-2, -1, 0, 1, 2], dtype=np.int8)
_SHARES = [0.01, 0.22, 0.55, 0.2, 0.02]
_GENES_PER_SEGMENT = 200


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


def _ours(path: Path) -> tuple[float, int]:
    start = time.perf_counter()
    study = load_study({"classes": ["a", "b"], "modalities": {"cnv": {"genes": ["ERBB2"]}}})
    cohort = read_cohort(study, {"modalities": {"cnv": {"path": path}}}, for_training=False)
    seconds = time.perf_counter() - start
    return seconds, sum(int(calls.sum()) for calls in cohort.inputs["cnv"].details)


def _pandas(path: Path) -> tuple[float, int]:
    import pandas as pd

    start = time.perf_counter()
    table = pd.read_csv(path, sep="\t", index_col=0)
    seconds = time.perf_counter() - start
    known = len(Cnv.gene_symbols())
    return seconds, sum(int(column.to_numpy()[:known].sum()) for _, column in table.items())


def _with_peak_memory(read: Callable[[Path], Any], path: Path) -> tuple[float, int, int]:
    seconds, total = read(path)
    # Unlike getrusage, this does not start from the parent's peak.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, total, int(peak[0]) >> 10


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks tables", description=__doc__)
    parser.add_argument("--genes", type=int, default=25_000)
    parser.add_argument("--samples", type=int, default=10_000)
    options = parser.parse_args(arguments)
    if options.genes < len(Cnv.gene_symbols()):
        parser.error(f"--genes must be at least {len(Cnv.gene_symbols())}")
    result: dict[str, Any] = vars(options)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data_cna.txt"
        expected = write_table(path, options.genes, options.samples)
        result["file_mb"] = path.stat().st_size >> 20
        for name, read in (("mmsub", _ours), ("pandas", _pandas)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, total, peak = process.submit(_with_peak_memory, read, path).result()
            if total != expected:
                raise RuntimeError(f"{name} read other calls than were written")
            result |= {f"{name}_seconds": round(seconds, 2), f"{name}_peak_mb": peak}
    ratio = round(result["pandas_seconds"] / result["mmsub_seconds"], 2)
    return result | {"peer": "pandas", "ratio": ratio}
