"""Putting a study file and a data file together, for a user to read and edit."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs, write_text
from mmsub.drafting.columns import MIN_CLASS_SIZE, Verdict, find_classes, judge_columns
from mmsub.readers.reading import Reading
from mmsub.readers.records import Records
from mmsub.readers.sources import RecordsSource
from mmsub.readers.spelling import some
from mmsub.settings import parse_settings
from mmsub.study import load_study

STUDY_HEADER = (
    "A draft. Every site gets this file, so read it before you share it. Check each field's type,",
    "add other sites' categories, and set each range to what is possible anywhere.",
    "If there is copy number, list this cancer's driver genes under cnv.genes.",
)


def draft_paths(folder: Path, *, overwrite: bool) -> tuple[Path, Path]:
    paths = (folder / "study.yaml", folder / "data.yaml")
    check_outputs(paths, overwrite=overwrite)
    return paths


def write_draft(path: Path, values: Mapping[str, Any], comments: Sequence[str]) -> None:
    # A line break from a user's heading would end the comment.
    printable = ("".join(c if c.isprintable() else " " for c in comment) for comment in comments)
    body = yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
    write_text(path, "".join(f"# {comment}\n" for comment in printable) + body)


class _Dumper(yaml.SafeDumper):
    """Puts each key on a line of its own, and each list on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


@dataclass(frozen=True)
class Draft:
    """The result of `init`. Its text is what `mmsub init` prints.

    Attributes:
        study: The study file.
        data: The data file.
        rare_labels: Labels that have too few patients, or that stand for no class.
        columns: For each column, its `heading`, its `field` and `type` if kept, and a `remark`.
    """

    study: Path
    data: Path
    classes: Sequence[str]
    rare_labels: Sequence[str]
    columns: pd.DataFrame

    def __str__(self) -> str:
        lines = [f"Classes: {', '.join(self.classes)}"]
        if self.rare_labels:
            why = f"as no class or under {MIN_CLASS_SIZE} patients"
            lines.append(f"Excluded, {why}: {some(self.rare_labels, 64)}")
        kept = self.columns["field"] != ""
        for title, columns in (("Fields", self.columns[kept]), ("Left out", self.columns[~kept])):
            lines += ["", title] if len(columns) else []
            for heading, _, kind, remark in columns.to_numpy():
                lines.append(f"  {heading}: {'; '.join(filter(None, [kind, remark]))}")
        command = shlex.join(["mmsub", "check", str(self.study), "--data", str(self.data)])
        return "\n".join([*lines, "", f"Read and edit the two drafts, then run:\n  {command}"])


def init(
    tables: Sequence[Path | str] | Path | str,
    *,
    label: str,
    out: Path | str = Path(),
    cnv: Path | str | None = None,
    slide_features: Path | str | None = None,
    numbers: Mapping[str, Path | str] | None = None,
    site_column: str | None = None,
    id_column: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    rows: Mapping[str, Sequence[str] | str] | None = None,
    overwrite: bool = False,
) -> Draft:
    """Write `study.yaml` and `data.yaml` in `out`, from tables of labels and clinical records.

    `label` is the heading of the classes. `numbers` names any further tables of numbers.
    `rows` keeps only the rows that have the given values, by heading.
    """
    out = Path(out)
    study_path, data_path = draft_paths(out, overwrite=overwrite)
    paths = [tables] if isinstance(tables, str | Path | pd.DataFrame) else list(tables)
    if not all(isinstance(path, str | Path) for path in paths):
        raise MmsubError("A data file can name only files. Save each table, and give its path.")
    options = _given(sheet=sheet, id_column=id_column, decimal=decimal, rows=dict(rows or {}))
    source = parse_settings(RecordsSource, {"path": paths, **options}, origin="init")
    records = Records(source, Reading("clinical"), [label])
    labels, classes, rare_labels = find_classes(records, label)
    if site_column:
        records.require(site_column)
    verdicts = judge_columns(
        records, labels, label, id_column=id_column, site_column=site_column, decimal=decimal
    )
    kept = [verdict for verdict in verdicts if verdict.proposal]

    def tables_with(*headings: str | None) -> dict[str, Any]:
        found = {
            _relative(path, out): table
            for path, table in zip(paths, records.tables, strict=True)
            if table.find([heading for heading in headings if heading])
        }
        picks = {
            h: list(v) for h, v in source.rows.items() if any(t.find([h]) for t in found.values())
        }
        names = list(found)
        return _given(path=names if len(names) > 1 else names[0], **options | {"rows": picks})

    sections: dict[str, Any] = {}
    sources: dict[str, Any] = {}
    if cnv:
        sections["cnv"], sources["cnv"] = {"genes": []}, {"path": _relative(cnv, out)}
    if kept:
        sections["clinical"] = {"fields": {verdict.name: verdict.section() for verdict in kept}}
        codes = {
            v.name: {"values": v.proposal.codes} for v in kept if v.proposal and v.proposal.codes
        }
        sources["clinical"] = tables_with(*(v.heading for v in kept)) | _given(fields=codes)
    if slide_features:
        sections["image"], sources["image"] = {}, {"features": _relative(slide_features, out)}
    for name, path in (numbers or {}).items():
        if name in sections:
            raise MmsubError(f"{name} is already a modality. Give its numbers another name.")
        sections[name], sources[name] = {"kind": "table"}, {"path": _relative(path, out)}
    if not sections:
        reasons = "".join(f"\n  {verdict.heading}: {verdict.reason}" for verdict in verdicts)
        raise MmsubError(f"No column is usable. Add a table, --cnv or --slide-features.{reasons}")

    study = _given(classes=classes, excluded_labels=rare_labels, modalities=sections)
    load_study(study)
    labelling = tables_with(label, site_column) | _given(column=label, site_column=site_column)
    write_draft(study_path, study, STUDY_HEADER)
    write_draft(
        data_path,
        {"labels": labelling, "modalities": sources},
        ["This file stays at your site. Columns that were left out of the study:"]
        + [f"  {verdict.heading}: {verdict.reason}" for verdict in verdicts if verdict.reason],
    )
    return Draft(study_path, data_path, classes, rare_labels, _as_frame(verdicts))


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def _relative(path: Path | str, folder: Path) -> str:
    """Relative if it is in or beside `folder`, so that they can move together."""
    path = Path(path).expanduser().resolve()
    if not path.exists():
        raise MmsubError(f"{path} does not exist. Check the path.")
    relative = os.path.relpath(path, folder.resolve())
    return str(path) if Path(relative).parts.count("..") > 1 else relative


def _as_frame(verdicts: Sequence[Verdict]) -> pd.DataFrame:
    rows = [
        (v.heading, v.name, v.proposal.section["type"], v.proposal.remark)
        if v.proposal
        else (v.heading, "", "", v.reason)
        for v in verdicts
    ]
    return pd.DataFrame(rows, columns=["heading", "field", "type", "remark"])
