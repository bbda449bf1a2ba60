import numpy as np
import pandas as pd
import yaml
from typer.testing import CliRunner

from mmsub.cli import build_app
from tests.models.maps import draw_patients, pna_study, write_patients


def mmsub(*arguments):
    result = CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_simulate_predict_explain_and_evaluate(tmp_path):
    data = write_patients(tmp_path, draw_patients(48, seed=6, side=3))
    study = pna_study({"rounds": 1}, **{"privacy.min_patients": 2, "inner_folds": 3})
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study.model_dump(mode="json")))
    mmsub("simulate", tmp_path / "study.yaml", "--data", data, "--out", tmp_path / "run")
    mmsub("predict", tmp_path / "run", "--data", data, "--out", tmp_path / "calls.csv")
    calls = pd.read_csv(tmp_path / "calls.csv")
    np.testing.assert_allclose(calls.filter(regex="^p_").sum(axis=1), np.ones(48))

    mmsub("explain", tmp_path / "run", "--data", data, "--out", tmp_path / "why")
    assert pd.read_csv(tmp_path / "why" / "predictions.csv").predicted.equals(calls.predicted)
    arguments = ("--data", data, "--out", tmp_path / "folds", "--folds", 2)
    mmsub("evaluate", tmp_path / "study.yaml", *arguments)
    assert pd.read_csv(tmp_path / "folds" / "predictions.csv").modalities.tolist() == ["graph"] * 48
