"""Which archives a study needs, and the study file and data file that go with them."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from mmsub.data import RecordsSource
from mmsub.drafting import init
from mmsub.drafting.files import draft_paths, write_draft
from mmsub.errors import MmsubError
from mmsub.fetching._archive import CALLS, PATIENTS, SAMPLES, unpack
from mmsub.fetching._download import download
from mmsub.files import check_outputs, write_csv
from mmsub.progress import log
from mmsub.readers.reading import Reading
from mmsub.readers.records import Records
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
        study = load_study(PAM50_COHORT).model_dump(mode="json", exclude_unset=True)
        del study["modalities"]["image"]
        write_draft(study_path, study, ["The shipped tcga_brca study, without slides."])
        labelled = [f"{_ATLAS}/{PATIENTS}", f"{_ATLAS}/{_SITES}"]
        data = {
            "labels": {"path": labelled, "column": label, "site_column": _SITE_COLUMN},
            "modalities": {
                "cnv": {"path": f"{_ATLAS}/{CALLS}"},
                "clinical": {"path": f"{_FIREHOSE}/{PATIENTS}"},
            },
        }
    else:
        calls = folders[0] / CALLS
        draft = init(
            [*tables, *sites],
            label=label,
            out=out,
            cnv=calls if calls.exists() else None,
            site_column=_SITE_COLUMN if sites else None,
            overwrite=overwrite,
        )
        log.info("%s", draft)
        data = read_yaml(data_path)
    if (folders[0] / SAMPLES).exists():
        data["patient_ids"] = {"table": {"path": f"{folders[0].name}/{SAMPLES}"}}
    terms = "The data has its own terms: see LICENSE and meta_study.txt beside the tables."
    write_draft(data_path, data, [terms, *sources])
    return study_path, data_path


def _get(folder: Path, base_url: str, checksums: Sequence[str], *, overwrite: bool) -> str:
    """Download and unpack one archive, unless that was done before. Say where it came from."""
    archive = folder.with_name(f"{folder.name}.tar.gz")
    if not archive.exists():
        check_outputs([folder], overwrite=overwrite)
        download(f"{base_url.rstrip('/')}/{archive.name}", archive)
    with archive.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    if checksums and checksum not in [expected.lower() for expected in checksums]:
        raise MmsubError(
            f"{archive} has the SHA-256 {checksum}, which is not among those given. "
            "The study may have been updated. Delete the file to download it again."
        )
    if overwrite or not folder.exists():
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
