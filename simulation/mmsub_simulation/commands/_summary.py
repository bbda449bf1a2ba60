"""What `simulate`, `evaluate` and `demo` share: an option, and what they print."""

from pathlib import Path
from typing import Annotated, Any

import typer

AloneOption = Annotated[
    bool, typer.Option("--alone", help="Also train each hospital alone, and compare. Slower.")
]


def training_summary(record: dict[str, Any], out: Path) -> str:
    kept = [name for name, modality in record["modalities"].items() if modality["reused"]]
    trained = [name for name in record["modalities"] if name not in kept]
    epsilon, sites = record["privacy"]["epsilon"], len(record["sites"])
    lines = [
        f"Trained {', '.join(trained) or 'the fusion'} on {'' if epsilon is None else 'about '}"
        f"{sum(record['patients'].values())} patients at {sites} site{'' if sites == 1 else 's'}, "
        f"in {record['rounds']} round trips."
    ]
    if kept:
        lines.append(f"Kept from the earlier run: {', '.join(kept)}.")
    if record["prior"]:
        lines.append(f"Started from the prior with the digest {record['prior'][:24]}.")
    if epsilon is not None:
        lines.append(f"Differential privacy, with epsilon {epsilon:g}, makes the counts noisy.")
    return "\n".join([*lines, f"Model: {out / 'model'}", reports_summary(out)])


def reports_summary(out: Path) -> str:
    return f"Report: {out / 'report.html'}\nEach hospital's own report: {out / 'sites'}"
