import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from mmsub._util.errors import MmsubError
from mmsub.cli import build_app
from mmsub.data.checking import check
from mmsub.drafting.draft import init
from mmsub.study import load_study

SIZE = 150


@pytest.fixture
def table(tmp_path):
    random = np.random.default_rng(0)
    classes = random.choice(["Adeno", "Squamous", "Small cell"], SIZE)
    rank = np.unique(classes, return_inverse=True)[1]
    columns = {
        "Case ID": [f"L{n:03}" for n in range(SIZE)],
        "Diagnosis": [*classes[:-1], "Carcinoid"],
        "Age at diagnosis": random.integers(40, 85, SIZE),
        "Marker": (rank + random.normal(size=SIZE)).round(2),
        "Stage": random.choice(["I", "IIA", "IIB", "IV"], SIZE),
        "Smoker": [*random.choice(["yes", "no"], SIZE - 1), "pipe, says Dr X"],
        "Akte": random.permutation(SIZE) + 5000,
        "Seen": pd.date_range("2020-01-01", periods=SIZE),
        "OS_MONTHS": random.random(SIZE),
        "Country": "Norway",
        "Code": np.array(["8140", "8041", "8070"])[rank],
        "Score": rank + random.random(SIZE) * 0.9,
        "Flag": classes == "Adeno",
        "Pattern": np.where(classes == "Adeno", random.choice(["acinar", "solid"], SIZE), ""),
    }
    pd.DataFrame(columns).to_csv(tmp_path / "lung.csv", sep=";", decimal=",", index=False)
    return tmp_path / "lung.csv"


def test_the_draft_keeps_features_and_says_why_not_the_rest(table, tmp_path):
    draft = init(table, label="diagnosis", out=tmp_path / "draft")
    columns = draft.columns.set_index("heading")
    assert columns["type"][columns["type"] != ""].to_dict() == {
        "Age at diagnosis": "numerical",
        "Marker": "numerical",
        "Stage": "ordinal",
        "Smoker": "categorical",
    }
    reasons = {"Akte": "identifier", "Seen": "date", "OS_MONTHS": "outcome", "Country": "constant"}
    reasons |= dict.fromkeys(["Code", "Score", "Flag", "Pattern"], "gives the label away")
    for heading, reason in reasons.items():
        assert reason in columns.loc[heading, "remark"]

    study = load_study(draft.study)
    assert study.excluded_labels == ("Carcinoid",)
    assert study.modalities["clinical"].fields["stage"].categories == ("I", "IIA", "IIB", "IV")
    assert "Dr X" not in draft.study.read_text()
    report = check(draft.study, draft.data)
    assert report.ok and report.patients.loc["Total", "clinical"] == SIZE - 1


def test_nothing_is_overwritten_unasked(table, tmp_path):
    (tmp_path / "data.yaml").write_text("mine")
    with pytest.raises(MmsubError, match="already exists"):
        init(table, label="Diagnosis", out=tmp_path)
    assert (tmp_path / "data.yaml").read_text() == "mine"


def test_a_dataframe_is_refused(table, tmp_path):
    with pytest.raises(MmsubError, match="Save each table"):
        init(pd.read_csv(table, sep=";"), label="Diagnosis", out=tmp_path)


def test_the_commands(table, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(build_app(), list(map(str, arguments)))

    assert (
        "Akte: an identifier" in run("init", table, "--label=Diagnosis", "--out", tmp_path).output
    )
    checking = ("check", tmp_path / "study.yaml", "--data", tmp_path / "data.yaml")
    assert run(*checking).exit_code == 0
    table.write_text(table.read_text().replace(";IV;", ";V;"))
    result = run(*checking)
    assert result.exit_code == 1 and "Unknown stage 'V'" in result.output
