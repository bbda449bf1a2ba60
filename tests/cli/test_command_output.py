import pytest
from typer.testing import CliRunner

from mmsub._util.errors import MmsubError
from mmsub.cli import build_app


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


def test_simulate_says_what_it_kept_and_left_out(synthetic_files, tmp_path):
    simulate = ("simulate", synthetic_files[0], "--data", synthetic_files[1], "--out")
    assert "Trained cnv, clinical, image on 320" in mmsub(*simulate, tmp_path / "first")
    spare = "modalities.rna={kind: table, optional: true}"
    output = mmsub(*simulate, tmp_path / "second", "--from", tmp_path / "first", "--set", spare)
    assert "Trained the fusion on" in output
    assert "Kept from the earlier run: cnv, clinical, image." in output
    assert "no site holds it: rna." in output
