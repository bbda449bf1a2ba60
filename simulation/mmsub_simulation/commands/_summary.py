"""What `simulate`, `evaluate` and `demo` share: an option, and what they print."""

from pathlib import Path
from typing import Annotated, Any

import typer

AloneOption = Annotated[
    bool, typer.Option("--alone", help="Also train each hospital alone, and compare. Slower.")
]


def training_summary(record: dict[str, Any], out: Path) -> str:
    return (
        f"Trained {', '.join(record['modalities'])} on {sum(record['patients'].values())} patients "
        f"at {len(record['sites'])} sites, in {record['rounds']} round trips.\n"
        f"Model: {out / 'model'}\n{reports_summary(out)}"
    )


def reports_summary(out: Path) -> str:
    return f"Report: {out / 'report.html'}\nEach hospital's own report: {out / 'sites'}"
