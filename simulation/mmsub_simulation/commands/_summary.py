"""What a finished training prints."""

from pathlib import Path
from typing import Any


def training_summary(record: dict[str, Any], out: Path) -> str:
    return (
        f"Trained {', '.join(record['modalities'])} on {sum(record['patients'].values())} patients "
        f"at {len(record['sites'])} sites, in {record['rounds']} round trips.\n"
        f"Model: {out / 'model'}\nReport: {out / 'report.html'}"
    )
