import shutil

import pytest
from typer.testing import CliRunner

from mmsub._util.errors import MmsubError
from mmsub.cli import build_app

SPARE = "modalities.rna={kind: table, optional: true}"
LEFT_OUT = "No site holds the optional modality rna, so it is left out."


def mmsub(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture(scope="module")
def model(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "model"
    demo[2].model.save(folder)
    return folder


def test_a_model_folder_stands_in_for_its_study(model, synthetic_files):
    study, data = synthetic_files
    expected = mmsub("check", model, "--data", data)
    assert "No problems found" in expected
    # The sections after the usable patients are about a training, which a model has behind it.
    assert mmsub("check", study, "--data", data).split("\n\n")[0] == expected.split("\n\n")[0]
    assert mmsub("check", model.parent, "--data", data) == expected
    with pytest.raises(MmsubError, match="names no slides"):
        mmsub("slides", model, "--data", data)


@pytest.mark.parametrize("name", ["", "calls.xlsx"])
def test_predict_writes_only_a_csv_file(model, synthetic_files, tmp_path, name):
    with pytest.raises(MmsubError, match="one CSV file"):
        mmsub("predict", model, "--data", synthetic_files[1], "--out", tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_simulate_says_what_it_kept_and_left_out(synthetic_files, tmp_path, caplog):
    caplog.set_level("INFO", "mmsub")
    simulate = ("simulate", synthetic_files[0], "--data", synthetic_files[1], "--out")
    assert "Trained cnv, clinical, image on 320" in mmsub(*simulate, tmp_path / "first")
    output = mmsub(*simulate, tmp_path / "second", "--from", tmp_path / "first", "--set", SPARE)
    assert "Trained the fusion on" in output
    assert "Kept from the earlier run: cnv, clinical, image." in output
    assert caplog.messages.count(LEFT_OUT) == 1


@pytest.mark.parametrize(
    "command", [["evaluate"], ["compare", "--fusion", "WLB", "--combination", "cnv+clinical"]]
)
def test_a_modality_left_out_of_every_fold_is_named_once(
    synthetic_files, tmp_path, caplog, command
):
    caplog.set_level("INFO", "mmsub")
    study, data = synthetic_files
    mmsub(*command, study, "--data", data, "--out", tmp_path, "--folds", 2, "--set", SPARE)
    assert caplog.messages.count(LEFT_OUT) == 1


def test_validate_and_predict_say_where_the_other_patients_are(model, synthetic_files, tmp_path):
    data = shutil.copytree(synthetic_files[1].parent, tmp_path / "data") / "data.yaml"
    labels = data.with_name("labels.csv")
    rows = labels.read_text().splitlines()
    labels.write_text("\n".join([*rows, "DEMO-Z001," + rows[-1].partition(",")[2]]))
    output = mmsub("validate", model, "--data", data, "--out", tmp_path)
    assert f"Scored 320 of 321 patients. {tmp_path / 'left_out.csv'} has the others." in output
    assert "DEMO-Z001" in (tmp_path / "left_out.csv").read_text()
    output = mmsub("predict", model, "--data", data, "--out", tmp_path / "calls.csv")
    assert "Predicted 320 of 321" in output
    assert "The column 'reason' says why" in output
