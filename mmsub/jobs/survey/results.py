"""A survey's report for the coordinator, and each site's comparison of itself with the totals."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmsub._util.arrays import Arrays, Floats
from mmsub._util.files import write_json
from mmsub._util.progress import log
from mmsub.federation.agreement import TRAIN
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import unflatten
from mmsub.federation.site import Site
from mmsub.jobs.survey.questions import PENDING, WHOLE, SurveyValues, cells, fields_of, tallies
from mmsub.privacy.expectation import DEFAULT_EPSILON, caveat, expectation
from mmsub.report.page import write_page
from mmsub.study import Study

# Half of a 95% interval, in deviations.
_MARGIN = 2
# Sound hospitals differ too, so a share must be off by this much beyond chance and noise.
_NOTABLE_GAP = 0.2
_FEWEST_PATIENTS = 10
_MOSTLY, _STRAY = 0.5, 0.1


class Findings(NamedTuple):
    """Totals, with the deviation of the noise in each of their cells.

    Attributes:
        widths: The number of each held modality's features. None where the sites' differ.
        patients: As `SurveyCounts` gives them.
        values: For each held modality, as `SurveyValues` gives them.
    """

    sites: Mapping[str, Sequence[str]]
    widths: Mapping[str, int | None]
    patients: Floats
    deviation: float
    values: Mapping[str, Arrays]
    deviations: Mapping[str, float]


def write_survey(out: Path, study: Study, findings: Findings) -> str:
    """Write `survey.json` and `report.html`, and return the verdict."""
    names = [*study.modalities, "any"]
    patients = dict(zip(names, _consistent(findings.patients), strict=True))
    total, problems = sum(map(_count, patients["any"])), list(_problems(study, findings, patients))
    record: dict[str, Any] = {
        "study": study.name,
        "sites": findings.sites,
        "privacy": study.privacy.model_dump(),
        "total": total,
        "patients": {
            name: dict(zip(study.classes, map(_count, row), strict=True))
            for name, row in patients.items()
            if name in (*findings.widths, "any")
        },
        "margin": round(_MARGIN * findings.deviation),
        "features": findings.widths,
        "values": {
            name: {
                field: dict(zip(cells(study, name)[field], map(_count, counts), strict=True))
                for field, counts in own.items()
            }
            for name, own in findings.values.items()
        },
        "margins": {name: round(_MARGIN * own) for name, own in findings.deviations.items()},
        "problems": problems,
    }
    outlook, sites = "", len(findings.sites)
    if study.privacy.epsilon is not None:
        privacy = study.privacy.model_copy(update={"epsilon": DEFAULT_EPSILON[TRAIN]})
        outlook = expectation(privacy, patients=max(total, 1), sites=sites)
        outlook += f" {caveat(privacy, sites=sites)}"
    about = "About " if findings.deviation else ""
    verdict = (
        f"{about}{total:,} patients at {sites} sites. Problems found: {len(problems) or 'none'}."
    )
    write_json(out / "survey.json", record)
    write_page(out / "report.html", "survey", record=record, verdict=verdict, outlook=outlook)
    return verdict


def _consistent(patients: Floats) -> Floats:
    """The nearest counts in which no modality has more patients than the last row, for any."""
    ranked = np.vstack([patients[-1], -np.sort(-patients[:-1], axis=0)])
    most = (ranked.cumsum(axis=0) / np.arange(1, len(ranked) + 1)[:, None]).max(axis=0)
    return np.vstack([np.minimum(patients[:-1], most), most])


def _count(value: float) -> int:
    return max(round(value), 0)


def _problems(study: Study, findings: Findings, patients: Mapping[str, Floats]) -> Iterator[str]:
    floor, margin = study.privacy.min_patients, _MARGIN * findings.deviation
    for label, count in zip(study.classes, patients["any"], strict=True):
        if count < floor:
            doubt = f", give or take {margin:.0f}" if margin else ""
            yield f"Only {_count(count)} patients have the label {label}{doubt}."
    for name, section in study.modalities.items():
        if name not in findings.widths:
            if not section.optional:
                yield f"No site holds {name}, and the study requires it."
            continue
        if findings.widths[name] is None:
            yield f"The sites' {name} features differ in number, columns, encoder or settings."
        if (holders := patients[name].sum()) < floor:
            yield f"Fewer than {floor} patients have {name}."
        noise = _MARGIN * findings.deviations[name]
        for field, counts in findings.values[name].items():
            if counts[0] - noise > _MOSTLY * holders:
                yield f"{name}: {field} is mostly missing."
            if field == WHOLE and counts[1] - noise > _STRAY * holders:
                yield f"{name}: many values lie outside the study's range. Check the units."


def write_own_comparison(folder: Path, open_site: Callable[[], Site]) -> None:
    """Totals cannot show which site has other units or codes. Each site can see that of itself."""
    if not (folder / PENDING).exists():
        return
    totals, site = ArrayBundle.load(folder / PENDING), open_site()
    study, fields = site.study, []
    for name, inputs in site.cohort.inputs.items():
        if name in totals and fields_of(study, name):
            pooled = unflatten(totals[name], SurveyValues(modality=name).shapes(study))
            for field, own in tallies(study, name, inputs.features).items():
                compared = _compared(own.sum(axis=0)[1:], pooled[field][1:], totals[name][-1])
                if compared:
                    labels = cells(study, name)[field][1:]
                    fields.append({"modality": name, "field": field, "cells": labels, **compared})
    if differing := [own["field"] for own in fields if own["differs"]]:
        log.warning("Check the units and codes of %s. See %s.", ", ".join(differing), folder)
    values = {"site": site.name, "study": study.name, "fields": fields, "differing": differing}
    write_json(folder / "results.json", values)
    write_page(folder / "report.html", "survey_site", **values)
    (folder / PENDING).unlink()


def _compared(own: Floats, pooled: Floats, deviation: float) -> dict[str, Any] | None:
    """Among the patients who have a value."""
    pooled = pooled.clip(0, 2**40)
    if min(own.sum(), pooled.sum()) < _FEWEST_PATIENTS:
        return None
    here, everywhere = own / own.sum(), pooled / pooled.sum()
    error = np.hypot(np.sqrt(everywhere * (1 - everywhere) / own.sum()), deviation / pooled.sum())
    differs = (abs(here - everywhere) > _NOTABLE_GAP + _MARGIN * error).any()
    return {"here": here.tolist(), "everywhere": everywhere.tolist(), "differs": bool(differs)}
