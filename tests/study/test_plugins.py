"""Changing a finished model, and adding a modality from outside the package."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

from mmsub._util.errors import MmsubError
from mmsub_simulation.simulation import simulate

HOW_TO = Path(__file__).parents[2] / "docs" / "how-to" / "add-a-modality.md"


@pytest.fixture(scope="module")
def files(synthetic_files):
    study_file, data_file = synthetic_files
    study = yaml.safe_load(study_file.read_text())
    study["modalities"]["clinical"]["model"] = {"kind": "mlp", "hidden": [8], "rounds": 2}

    def with_modalities(*names, **keys):
        data = yaml.safe_load(data_file.read_text())
        data["labels"]["path"] = str(data_file.parent / data["labels"]["path"])
        data["modalities"] = {
            name: {
                key: str(data_file.parent / path) for key, path in data["modalities"][name].items()
            }
            for name in names
        }
        return {**study, "modalities": {n: study["modalities"][n] for n in names}, **keys}, data

    return with_modalities


@pytest.fixture(scope="module")
def finished(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    simulate(*files("cnv", "clinical"), folder)
    return folder


def stored(run):
    return {path.stem: path.read_bytes() for path in (run / "model" / "modalities").iterdir()}


def test_adding_a_modality_leaves_the_other_models_byte_for_byte(files, finished, tmp_path):
    study, data = files("cnv", "clinical", "image")
    # With other patients, any retraining would give other weights.
    data["labels"]["path"] = pd.read_csv(data["labels"]["path"]).iloc[5:]
    record = simulate(study, data, tmp_path, start_from=finished).record
    assert [own["reused"] for own in record["modalities"].values()] == [True, True, False]
    after = stored(tmp_path)
    assert after.pop("image") and after == stored(finished)


def test_dropping_a_modality_and_changing_the_fusion_trains_only_the_fusion(
    files, finished, tmp_path
):
    changed = files("clinical", fusion={"kind": "intermediate", "rounds": 1})
    outcome = simulate(*changed, tmp_path, start_from=finished)
    assert outcome.record["modalities"]["clinical"]["reused"]
    assert stored(tmp_path) == {"clinical": stored(finished)["clinical"]}
    assert outcome.model.fusion["widths"].tolist() == [8]


def test_another_seed_would_fit_the_fusion_on_training_patients_and_is_refused(files, finished):
    with pytest.raises(MmsubError, match="seed"):
        simulate(*files("clinical", seed=1), start_from=finished)


def test_the_plug_in_of_the_how_to_works_from_outside_the_package(files, finished, tmp_path):
    source = HOW_TO.read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "mmsub_mutations.py").write_text(source)
    installed = tmp_path / "mmsub_mutations-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: mmsub-mutations\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(
        "[mmsub.modalities]\nmutations = mmsub_mutations:GeneLists\n"
    )

    study, data = files("clinical")
    labels = pd.read_csv(data["labels"]["path"])
    (tmp_path / "mutations").mkdir()
    for patient, subtype in zip(labels["patient_id"], labels["subtype"], strict=True):
        genes = {"Basal": "TP53", "LumA": "PIK3CA"}.get(subtype, "")
        (tmp_path / "mutations" / f"{patient}.txt").write_text(genes)
    study["modalities"]["mutations"] = {"genes": ["TP53", "PIK3CA"]}
    data["modalities"]["mutations"] = {"folder": "mutations"}
    new_patients = {"modalities": {"mutations": {"folder": "mutations"}}}
    for name, content in (("study", study), ("data", data), ("new", new_patients)):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(content))

    for command in (
        ["simulate", "study.yaml", "--data", "data.yaml", "--out", "run", "--from", finished],
        ["predict", "run/model", "--data", "new.yaml", "--out", "predictions.csv"],
    ):
        program = [sys.executable, "-c", "from mmsub.cli import main; main()", *command]
        subprocess.run(
            program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True
        )
    predictions = pd.read_csv(tmp_path / "predictions.csv").merge(labels, on="patient_id")
    assert (predictions.query("subtype == 'Basal'")["predicted"] == "Basal").all()
    assert stored(tmp_path / "run")["clinical"] == stored(finished)["clinical"]
