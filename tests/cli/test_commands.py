import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

COMMAND = Path(sys.executable).with_name("mmsub")
CLASSES = ["LumA", "LumB", "Basal", "Her2"]


def mmsub(*arguments, fails=False):
    done = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode != 0) == fails, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr if fails else done.stdout


@pytest.fixture(scope="module")
def trained(synthetic_files, tmp_path_factory):
    study, data = synthetic_files
    out = tmp_path_factory.mktemp("run")
    mmsub("simulate", study, "--data", data, "--out", out)
    return out


def test_simulate_writes_a_model_of_safetensors_and_text(trained):
    record = json.loads((trained / "run.json").read_text())
    assert record["rounds"] > 0 and len(record["bytes_sent"]) == 6
    assert (trained / "report.html").is_file()
    suffixes = {path.suffix for path in (trained / "model").rglob("*.*")}
    assert {".json", ".safetensors"} <= suffixes <= {".json", ".safetensors", ".md"}


def test_an_output_is_replaced_only_when_asked(synthetic_files, trained):
    study, data = synthetic_files
    arguments = ("simulate", study, "--data", data, "--out", trained)
    assert "--overwrite" in mmsub(*arguments, fails=True)
    mmsub(*arguments, "--overwrite")
    assert not list(trained.glob(".*"))


def test_predict_needs_no_labels_and_neither_torch_nor_scikit_learn(
    synthetic_files, trained, tmp_path
):
    clinical = synthetic_files[1].with_name("clinical.csv")
    (tmp_path / "data.yaml").write_text(f"modalities: {{clinical: {{path: {clinical}}}}}")
    script = (
        "import sys, mmsub;"
        f"table = mmsub.predict({str(trained / 'model')!r}, {str(tmp_path / 'data.yaml')!r});"
        "print(*set(table.modalities), *{'torch', 'sklearn', 'flwr'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "clinical\n"


def test_a_model_from_a_later_release_is_refused(synthetic_files, trained, tmp_path):
    description = shutil.copytree(trained / "model", tmp_path / "model") / "model.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format_version": 99}))
    arguments = ("--data", synthetic_files[1], "--out", tmp_path / "out.csv")
    assert "Upgrade mmsub" in mmsub("predict", tmp_path / "model", *arguments, fails=True)


@pytest.mark.parametrize("by", ["patient", "site"])
def test_evaluate_reports_scikit_learns_figures(synthetic_files, tmp_path, by):
    study, data = synthetic_files
    mmsub("evaluate", study, "--data", data, "--out", tmp_path, "--folds", 3, "--by", by)
    table = pd.read_csv(tmp_path / "predictions.csv")
    found = json.loads((tmp_path / "metrics.json").read_text())["fusion"]
    labels = table.label.map(CLASSES.index)
    probabilities = table[[f"p_{name}" for name in CLASSES]].to_numpy()
    predicted = probabilities.argmax(axis=1)
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "macro_auc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
        "log_loss": metrics.log_loss(labels, probabilities),
    }
    for name, value in expected.items():
        assert found[name] == pytest.approx(value)
        assert found["intervals"][name][0] < value < found["intervals"][name][1]
    assert np.array_equal(found["confusion"], metrics.confusion_matrix(labels, predicted))
    assert (table.groupby("site").fold.nunique().max() == 1) == (by == "site")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("data.yaml", ("clinical.csv", "absent.csv"), "absent.csv"),
        ("data.yaml", ("site_column", "sight_column"), "Did you mean 'site_column'"),
        ("labels.csv", ("Basal", "Basil"), "Basil"),
        ("clinical.csv", ("DEMO-", "OTHER-"), "No ID in clinical"),
    ],
)
def test_bad_input_is_explained_before_training(synthetic_files, tmp_path, file, change, message):
    folder = shutil.copytree(synthetic_files[0].parent, tmp_path / "data")
    (folder / file).write_text((folder / file).read_text().replace(*change))
    arguments = (folder / "study.yaml", "--data", folder / "data.yaml", "--out", tmp_path / "out")
    assert message in mmsub("simulate", *arguments, fails=True)
    assert not (tmp_path / "out").exists()


def test_whoever_can_read_a_model_folder_can_read_its_weights(trained):
    modes = {path.stat().st_mode for path in (trained / "model").rglob("*") if path.is_file()}
    assert len(modes) == 1


@pytest.mark.parametrize(("own", "spins"), [({}, 3000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_torchs_idle_threads_soon_give_up_their_cores(own, spins):
    plain = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    shown = subprocess.check_output(
        [sys.executable, "-c", "import mmsub, torch"],
        env={**plain, **own, "OMP_DISPLAY_ENV": "verbose"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown


def test_a_mistyped_study_gets_a_suggestion(synthetic_files):
    error = mmsub("check", "tcga_brac", "--data", synthetic_files[1], fails=True)
    assert "Did you mean 'tcga_brca'?" in error
