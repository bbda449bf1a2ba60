"""Filling a template. Every value is escaped, and a page may load nothing and run nothing."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmsub._util.files import write_json, write_text
from mmsub._version import __version__
from mmsub.report import numbers

# Okabe and Ito's colours, which people with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555", "#8c6d1f")


def write_page(path: Path, template: str, **values: Any) -> None:
    write_text(path, _environment().get_template(f"{template}.html").render(values))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("mmsub.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals["version"] = __version__
    environment.filters.update(
        percent=numbers.percent,
        decimal=numbers.decimal,
        auc=numbers.auc,
        size=numbers.size,
        colour=lambda number: _COLOURS[number % len(_COLOURS)],
    )
    return environment


def write_site_report(folder: Path, results: Mapping[str, Any], *, cross_validated: bool) -> None:
    """`cross_validated` says that the fusion, too, never saw the patients."""
    write_json(folder / "results.json", results)
    write_page(folder / "report.html", "site", **results, cross_validated=cross_validated)
