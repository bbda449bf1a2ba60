"""Made-up inputs for `commands`. Each function fills one folder, for a number of patients."""

import gzip
import io
import shutil
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from benchmarks._consortium import StandingConsortium
from benchmarks._processes import wait_until
from benchmarks._synthetic import STUDY, write_hospital, write_hospitals
from mmsub._util.files import write_json
from mmsub_client.hospital import Hospital
from mmsub_simulation import simulate
from mmsub_simulation.synthetic import slides as drawing
from mmsub_simulation.synthetic import tables
from mmsub_simulation.synthetic.hospitals import CLASSES

_SPARE_COLUMNS = 100
_META = {
    "data_clinical_patient.txt": ("CLINICAL", "PATIENT_ATTRIBUTES"),
    "data_cna.txt": ("COPY_NUMBER_ALTERATION", "DISCRETE"),
}


def cohort(folder: Path, patients: int) -> None:
    """Gene calls, clinical records as wide as a registry's, slide features, and their model."""
    generator = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "patient_id": [f"P{number:06}" for number in range(patients)],
            "subtype": generator.choice(CLASSES, patients, p=[0.5, 0.22, 0.18, 0.1]),
            "hospital": [f"Site {n % max(3, patients // 300)}" for n in range(patients)],
        }
    )
    rows.to_csv(folder / "labels.csv", index=False)
    tables.write_cnv(folder / "cnv.txt.gz", rows, generator)
    _write_parquet(folder)
    tables.write_patch_features(folder / "features", rows, generator)
    tables.write_clinical(folder / "clinical.csv", rows, generator)
    spare = {
        f"Item {number}": generator.normal(50, 10, patients).round(1)
        if number % 4 == 0
        else generator.choice(["Yes", "No", "Not available", ""], patients)
        for number in range(_SPARE_COLUMNS)
    }
    spare["Months"] = generator.exponential(40, patients).round(2)
    spare["Status"] = generator.choice(["Alive", "Dead"], patients, p=[0.8, 0.2])
    records = pd.read_csv(folder / "clinical.csv").join(pd.DataFrame(spare))
    records.to_csv(folder / "clinical.csv", index=False)
    sections = {"cnv": tables.CNV_SECTION, "clinical": tables.CLINICAL_SECTION, "image": {}}
    labels = {"path": "labels.csv", "column": "subtype", "site_column": "hospital"}
    clinical = {"clinical": {"path": "clinical.csv"}}
    others = {"cnv": {"path": "cnv.txt.gz"}, "image": {"features": "features"}}
    follow_up = {"time": "Months", "event": "Status"}
    _write_yaml(
        folder,
        study={"classes": list(CLASSES), "modalities": sections},
        data={"labels": labels, "modalities": clinical | others},
        records={"labels": labels, "modalities": clinical},
        follow_up={"labels": labels, "modalities": clinical, "follow_up": follow_up},
    )
    simulate(folder / "study.yaml", folder / "data.yaml").model.save(folder / "model")
    _write_archive(folder, records.assign(SUBTYPE=rows["subtype"]))


def _write_parquet(folder: Path) -> None:
    with gzip.open(folder / "cnv.txt.gz", "rt") as file:
        samples = file.readline().split()[1:]
        genes, rows = zip(*(line.split("\t", 1) for line in file), strict=True)
    calls = pd.DataFrame(np.loadtxt(rows, np.int8), pd.Index(genes, name="Hugo_Symbol"), samples)
    calls.to_parquet(folder / "cnv.parquet")


def _write_archive(folder: Path, records: pd.DataFrame) -> None:
    """The same tables, as cBioPortal serves a study."""
    files = {
        "data_clinical_patient.txt": records.to_csv(sep="\t", index=False).encode(),
        "data_cna.txt": gzip.decompress((folder / "cnv.txt.gz").read_bytes()),
    }
    for name, (kind, form) in _META.items():
        meta = f"genetic_alteration_type: {kind}\ndatatype: {form}\ndata_filename: {name}\n"
        files[name.replace("data", "meta")] = meta.encode()
    with tarfile.open(folder / "public.tar.gz", "w:gz", compresslevel=6) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"public/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def slides(folder: Path, patients: int) -> None:
    """One of the demo's small slides for every hundred patients."""
    for number in range(max(1, patients // 100)):
        drawing.write_slide(folder / "slides" / f"P{number}.tiff", number % len(CLASSES), number)
    sections = {"image": drawing.IMAGE_SETTINGS, "graph": drawing.GRAPH_SETTINGS}
    _write_yaml(
        folder,
        study={"classes": list(CLASSES), "modalities": sections},
        data={"modalities": {name: {"slides": "slides", "cache": "../out"} for name in sections}},
    )


def weights(folder: Path, patients: int) -> None:
    """100 MB for every thousand patients."""
    import torch

    torch.save({f"layer{n}": torch.rand(250_000) for n in range(patients // 10)}, folder / "a.pth")


def consortium(folder: Path, patients: int) -> None:
    """Three hospitals that have really run a job for every hundred patients, a tenth trainings.

    The first has then grown to `patients`, and has approved the first of two open proposals.
    """
    data = write_hospitals(folder.with_name("hospitals"), "ABC", 60)
    terms: dict[str, Any] = {"overrides": None, "policy": {"epsilon_budget": 5000}}
    with StandingConsortium(folder, STUDY, data, **terms) as group:
        group.start_all()
        for number in range(max(1, patients // 100)):
            job = group.coordinator.propose(job="survey" if number % 10 else "train", again=True)
            group.approve(job)
            group.ended(job)
            if job.gives_model:
                model = job.fingerprint
        results = group.hospitals["A"].folder / "results"
        wait_until(lambda: all((one / "report.html").exists() for one in results.iterdir()))
        waiting = group.coordinator.propose(job="survey", again=True)
        group.received(waiting.fingerprint, "A")
        group.approve(group.coordinator.propose(again=True), "A")
    write_hospital(data["A"].parent, 0, patients)
    shutil.copytree(data["A"].parent, folder / "tables")
    invitation = group.coordinator.invitation_file
    Hospital.init(folder / "newcomer", invitation, name="D", data=data["B"])
    names = {"proposal": waiting.fingerprint, "members": waiting.members_fingerprint}
    write_json(folder / "names.json", names | {"model": model, "address": group.listen})
    _write_yaml(folder, study=STUDY)


def _write_yaml(folder: Path, **files: Any) -> None:
    for name, content in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
