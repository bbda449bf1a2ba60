"""Fetching a public cBioPortal study, and drafting its study file and data file."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs, write_csv
from mmsub._util.progress import log
from mmsub.drafting.archive import CALLS, PANELS, PATIENTS, RATIOS, SAMPLES, SEGMENTS, TERMS, unpack
from mmsub.drafting.copy_number import draft_cnv
from mmsub.drafting.download import download
from mmsub.drafting.draft import STUDY_HEADER, draft_paths, init, write_draft
from mmsub.readers.identity import identify
from mmsub.readers.reading import Reading
from mmsub.readers.records import Records
from mmsub.readers.sources import PatientIdRules, RecordsSource, SampleTable
from mmsub.readers.tables import read_table
from mmsub.settings import read_yaml
from mmsub.study import load_study

DATAHUB = "https://datahub.assets.cbioportal.org"
PAM50_COHORT = "tcga_brca"
# PanCancer Atlas has the PAM50 calls, but only the older release has ER, PR and HER2 status.
_ATLAS, _FIREHOSE = "brca_tcga_pan_can_atlas_2018", "brca_tcga"
_SITES, _SITE_COLUMN = "sites.csv", "barcode_site"


def fetch(
    name: str = PAM50_COHORT,
    *,
    out: Path | str | None = None,
    label: str = "SUBTYPE",
    url: str | None = None,
    sha256: Sequence[str] = (),
    overwrite: bool = False,
) -> tuple[Path, Path]:
    """Download a cBioPortal study into `out`. Return its study file and its data file.

    `url` is a mirror of the archives. If `sha256` is given, each archive must have one of those.
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,99}", name, re.ASCII):
        raise MmsubError(f"{name!r} is not a study's ID. Use one such as brca_metabric.")
    out = Path(out or name)
    study_path, data_path = draft_paths(out, overwrite=overwrite)
    folders = [out / study for study in ((_ATLAS, _FIREHOSE) if name == PAM50_COHORT else (name,))]
    checksums = [sha256] if isinstance(sha256, str) else sha256
    sources = [_get(folder, url or DATAHUB, checksums, overwrite=overwrite) for folder in folders]

    tables = [path for path in (folders[0] / PATIENTS, folders[0] / SAMPLES) if path.exists()]
    sites = _write_sites(tables, folders[0] / _SITES)
    if name == PAM50_COHORT:
        data = _draft_pam50(folders[0], label, study_path)
    else:
        cnv, section, remarks = _copy_number(folders[0])
        draft = init(
            [*tables, *sites],
            label=label,
            out=out,
            cnv=out / cnv["path"] if cnv else None,
            site_column=_SITE_COLUMN if sites else None,
            overwrite=overwrite,
        )
        log.info("%s", draft)
        data, study = read_yaml(data_path), read_yaml(study_path)
        if cnv:
            data["modalities"]["cnv"], study["modalities"]["cnv"] = cnv, section
        for remark in remarks:
            log.warning("%s", remark)
        write_draft(study_path, study, [*STUDY_HEADER, *remarks])
    if (folders[0] / SAMPLES).exists():
        data["patient_ids"] = {"table": {"path": f"{folders[0].name}/{SAMPLES}"}}
        if repeats := _later_samples(folders[0] / SAMPLES):
            data["patient_ids"]["ignore"] = repeats
            sources.append("Of a patient's several primary tumours, only the first is used.")
    write_draft(data_path, data, [*map(_terms, folders), *sources])
    return study_path, data_path


def _draft_pam50(atlas: Path, label: str, study_path: Path) -> dict[str, Any]:
    """Write the study file, and return the content of the data file."""
    study = load_study(PAM50_COHORT).model_dump(mode="json", exclude_unset=True)
    del study["modalities"]["image"]
    write_draft(study_path, study, ["The shipped tcga_brca study, without slides."])
    modalities = {
        "cnv": {"path": f"{_ATLAS}/{CALLS}"},
        "clinical": {"path": f"{_FIREHOSE}/{PATIENTS}"},
    }
    for build, file in SEGMENTS.items():
        if (atlas / file).exists():
            modalities["segments"] = {"path": f"{_ATLAS}/{file}", "build": build}
    labelled = [f"{_ATLAS}/{PATIENTS}", f"{_ATLAS}/{_SITES}"]
    labels = {"path": labelled, "column": label, "site_column": _SITE_COLUMN}
    return {"labels": labels, "modalities": modalities}


def _copy_number(folder: Path) -> tuple[dict[str, str], dict[str, Any], list[str]]:
    """The first form that is usable: its source, its section of the study, and remarks."""
    forms = {CALLS: {}, **{file: {"build": build} for build, file in SEGMENTS.items()}}
    remarks = []
    for file, keys in (forms | {RATIOS: {"scale": "log2"}}).items():
        if (folder / file).exists():
            try:
                section = draft_cnv({"path": folder / file, **keys}, folder / PANELS)
            except MmsubError as error:
                remarks.append(f"Not used: {error}")
                continue
            return {"path": f"{folder.name}/{file}", **keys}, section, remarks
    return {}, {}, remarks


def _later_samples(path: Path) -> list[str]:
    """The primary tumours of patients who have an earlier one in order of name."""
    ids, table = identify(PatientIdRules(table=SampleTable(path=path)), []), read_table(path)
    samples = {name for column in table.find(["SAMPLE_ID"]) for name in table.column(column)}
    patients = {name: ids.patient_of(name) for name in sorted(samples, reverse=True)}
    firsts = {patient: name for name, patient in patients.items()}
    return sorted(name for name, p in patients.items() if p is not None and firsts[p] != name)


def _terms(folder: Path) -> str:
    present = " and ".join(name for name in TERMS if (folder / name).exists())
    if (folder / TERMS[0]).exists():
        return f"The data has its own terms: see {present} in {folder.name}."
    described = f"in {folder.name}/{present} and " if present else ""
    return (
        f"{folder.name} comes with no licence file. Look for its terms, and the paper to cite, "
        f"{described}on its page at cBioPortal."
    )


def _get(folder: Path, base_url: str, checksums: Sequence[str], *, overwrite: bool) -> str:
    """Download and unpack one archive, unless that was done before. Say where it came from."""
    archive = folder.with_name(f"{folder.name}.tar.gz")
    if not archive.exists():
        check_outputs([folder], overwrite=overwrite)
    elif not overwrite:
        return _open(archive, folder, checksums, again=False)
    else:
        with suppress(MmsubError):
            return _open(archive, folder, checksums, again=True)
        log.info("%s is not usable, so it is downloaded again.", archive)
    download(f"{base_url.rstrip('/')}/{archive.name}", archive)
    return _open(archive, folder, checksums, again=True)


def _open(archive: Path, folder: Path, checksums: Sequence[str], *, again: bool) -> str:
    with archive.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    if checksums and checksum not in [expected.lower() for expected in checksums]:
        raise MmsubError(
            f"{archive} has the SHA-256 {checksum}, which is not among those given. "
            "The study may have been updated. Add --overwrite to download it again."
        )
    if again or not folder.exists():
        unpack(archive, folder)
    return f"cBioPortal's {archive.name}, SHA-256 {checksum}"


def _write_sites(tables: Sequence[Path], path: Path) -> list[Path]:
    """A TCGA barcode names the site that gave the tissue. Other studies get no such table."""
    patients = Records(RecordsSource(path=tuple(tables)), Reading("labels"), []).patients
    if not all(patient.startswith("TCGA-") for patient in patients):
        return []
    sites = [f"site {patient.split('-')[1]}" for patient in patients]
    write_csv(path, pd.DataFrame({"patient_id": patients, _SITE_COLUMN: sites}))
    return [path]
