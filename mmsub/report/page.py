"""Filling a template. Every value is escaped, and a page may load nothing and run nothing."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmsub._util.files import write_json, write_text
from mmsub._version import __version__
from mmsub.report import charts, numbers, summary, tables

# Okabe and Ito's colours, which people with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555", "#8c6d1f")
_LONGEST_NAME = 50

# What the coordinator can have seen of a site's own figures.
type Shared = Literal["nothing", "accuracy", "sums"]


def write_page(path: Path, template: str, **values: Any) -> None:
    write_text(path, render(template, **values))


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(values)


def file_names(names: Iterable[str], *, otherwise: str) -> list[str]:
    """Letters, digits and hyphens only, and distinct on a disk that ignores case."""
    taken: dict[str, None] = {}
    numbers: Counter[str] = Counter()
    for name in names:
        stem = re.sub(r"[\W_]+", "-", name.casefold())[:_LONGEST_NAME].strip("-") or otherwise
        name = stem
        while name in taken:
            numbers[stem] += 1
            name = f"{stem}-{numbers[stem] + 1}"
        taken[name] = None
    return list(taken)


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
    environment.globals.update(version=__version__, charts=charts, summary=summary, tables=tables)
    environment.filters.update(
        percent=numbers.percent,
        chance=numbers.chance,
        size=numbers.size,
        colour=lambda number: _COLOURS[number % len(_COLOURS)],
    )
    return environment


def write_site_report(
    folder: Path, results: Mapping[str, Any], *, cross_validated: bool, shared: Shared
) -> None:
    """`cross_validated` says that the fusion, too, never saw the patients."""
    write_json(folder / "results.json", results)
    write_page(
        folder / "report.html", "site", **results, cross_validated=cross_validated, shared=shared
    )
