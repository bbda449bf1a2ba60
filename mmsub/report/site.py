"""A hospital's own report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmsub.files import write_json
from mmsub.report.page import write_page


def write_site_report(folder: Path, results: Mapping[str, Any], *, cross_validated: bool) -> None:
    """`cross_validated` says that the fusion, too, never saw the patients."""
    write_json(folder / "results.json", results)
    write_page(folder / "report.html", "site", **results, cross_validated=cross_validated)
