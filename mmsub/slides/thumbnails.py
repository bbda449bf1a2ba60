"""One page with every slide's thumbnail and result, worst first."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from jinja2 import StrictUndefined, Template

from mmsub._util.files import write_text
from mmsub.slides.cache import Record

PAGE = "slides.html"
_GROUPS = ("Refused", "Used although quality control refused them", "Used, with a note", "Used")


@dataclass(frozen=True)
class Outcome:
    """What became of one file. A file that is left out has no record."""

    slide: str
    patient_id: str | None
    status: str
    detail: str
    thumbnail: Path | None = None
    record: Record | None = None


def write_thumbnails(folder: Path, modality: str, outcomes: Sequence[Outcome]) -> None:
    """The pictures stay in their own files, so a browser loads only those that are in view."""
    ranked = sorted(((_rank(o.record), o) for o in outcomes if o.record), key=lambda pair: pair[0])
    groups = {
        title: [outcome for rank, outcome in ranked if rank[0] == number]
        for number, title in enumerate(_GROUPS)
    }
    source = files(__package__).joinpath("thumbnails.html").read_text(encoding="utf-8")
    page = Template(source, autoescape=True, undefined=StrictUndefined, trim_blocks=True).render(
        modality=modality,
        counts=Counter(outcome.status for outcome in outcomes),
        groups={title: members for title, members in groups.items() if members},
        left_out=[outcome for outcome in outcomes if outcome.record is None],
        address=lambda path: quote(bytes(path.relative_to(folder, walk_up=True))),
    )
    write_text(folder / PAGE, page)


def _rank(record: Record) -> tuple[int, float]:
    """The group, then the weaker of the two measures, each on the scale of a sound slide."""
    group = 0 if record.failed else 1 if record.overruled else 2 if record.notes else 3
    if record.sharpness is None or record.eosin is None:
        return group, float("inf")
    return group, min(record.sharpness / 0.9, record.eosin / 0.3)
