"""How time and memory grow with sites, features and modalities, on made-up tables.

`growth` is the worst case's growth in time over its growth in size.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._processes import apart, cost_of

_CLASSES = ["a", "b", "c", "d"]
_BASE = {"patients": 1000, "sites": 31, "widths": (95, 30, 192)}
# Each case, and how many times larger its job is.
_CASES: dict[str, tuple[dict[str, Any], float]] = {
    "base": ({}, 1),
    "100_sites": ({"sites": 100}, 100 / 31),
    "2048_wide": ({"widths": (95, 30, 2048)}, 2173 / 317),
    "20000_wide": ({"widths": (20_000,), "suffix": "tsv"}, 20_000 / 317),
    "eight_modalities": ({"widths": (95, 30, 192) * 2 + (95, 117)}, 8 / 3),
}


def run(arguments: list[str]) -> dict[str, Any]:
    results: dict[str, Any] = {}
    # Arguments name the cases to run beside the base.
    cases = {n: case for n, case in _CASES.items() if n in ("base", *arguments) or not arguments}
    for name, (change, _) in cases.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            apart(_write_study, folder, **_BASE | change)
            files = (folder / "study.yaml", "--data", folder / "data.yaml", "--out", folder)
            cost = cost_of("simulate", *files, "--overwrite", repeats=1)
            record = json.loads((folder / "run.json").read_text())
        megabytes = round(max(record["bytes_sent"].values()) / 1e6, 1)
        results[name] = {**cost._asdict(), "rounds": record["rounds"], "megabytes_sent": megabytes}
        print(name, results[name], flush=True)
    base = results["base"]["seconds"]
    growths = [results[n]["seconds"] / base / size for n, (_, size) in cases.items() if size > 1]
    return {**results, "growth": round(max(growths), 2)}


def _write_study(
    folder: Path, *, patients: int, sites: int, widths: tuple[int, ...], suffix: str = "parquet"
) -> None:
    generator = np.random.default_rng(0)
    ids = pd.Index([f"P{number}" for number in range(patients)], name="patient_id")
    labels = generator.choice(len(_CLASSES), patients, p=[0.5, 0.22, 0.18, 0.1])
    columns = {"label": np.take(_CLASSES, labels), "site": np.arange(patients) % sites}
    pd.DataFrame(columns, ids).to_csv(folder / "labels.csv")
    names = [f"table{number}" for number in range(len(widths))]
    for name, width in zip(names, widths, strict=True):
        # Like real features, these are mixes of factors whose strengths fall off.
        factors = generator.normal(size=(patients, min(width, 256)))
        factors[:, 2:6] += 1.2 * np.eye(len(_CLASSES))[labels]
        factors /= np.sqrt(1 + np.arange(factors.shape[1]))
        values = factors @ generator.normal(size=(factors.shape[1], width))
        values += generator.normal(0, 0.3, values.shape)
        table = pd.DataFrame(values, ids).add_prefix("f")[generator.random(patients) < 0.9]
        if suffix == "parquet":
            table.to_parquet(folder / f"{name}.parquet")
        else:
            with (folder / f"{name}.tsv").open("w") as file:
                print("patient_id", *table.columns, sep="\t", file=file)
                for patient, row in zip(table.index, table.to_numpy(), strict=True):
                    np.savetxt(file, row[None], fmt=patient + "\t%.3f" * width)
    # A table as wide as an encoder's features is used whole.
    section = {"kind": "table"} | ({"max_features": 2048} if max(widths) <= 2048 else {})
    study = {"classes": _CLASSES, "modalities": dict.fromkeys(names, section)}
    data = {
        "labels": {"path": "labels.csv", "column": "label", "site_column": "site"},
        "modalities": {name: {"path": f"{name}.{suffix}"} for name in names},
    }
    (folder / "study.yaml").write_text(json.dumps(study))
    (folder / "data.yaml").write_text(json.dumps(data))
