import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from mmsub._util.errors import MmsubError
from mmsub.cli import build_app
from mmsub.drafting.draft import init
from mmsub.study import load_study
from mmsub.trained.checking import check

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


def draft_of(folder, labels, **columns):
    folder.mkdir(exist_ok=True)
    table = pd.DataFrame({"id": [f"P{n}" for n in range(len(labels))], "call": labels, **columns})
    table.to_csv(folder / "t.csv", index=False)
    draft = init(folder / "t.csv", label="call", out=folder)
    assert check(draft.study, draft.data).ok
    return draft, load_study(draft.study)


def test_bookkeeping_and_other_calls_stay_out(tmp_path):
    random = np.random.default_rng(0)
    others = {
        "THREEGENE": random.choice(["ER+/HER2- Low Prolif", "HER2+"], SIZE),
        "second_opinion": random.choice(["LumA", "Basal-like"], SIZE),
        "redcap_data_access_group": random.choice(["north", "south"], SIZE),
        "pathology_complete": random.choice([0, 2], SIZE),
        "age_at_death": random.integers(50, 90, SIZE),
    }
    labels = random.choice(["LumA", "Basal", "NC"], SIZE)
    _, study = draft_of(tmp_path, labels, age=random.integers(30, 80, SIZE), **others)
    assert list(study.modalities["clinical"].fields) == ["age"]
    assert study.excluded_labels == ("NC",)


def test_codes_for_missing_are_mapped_to_null(tmp_path):
    random = np.random.default_rng(0)
    labels = random.choice(["a", "b"], SIZE)
    ranges = {"age": (30, 84), "size": (5, 60), "nodes": (0, 12), "grade": (1, 4), "level": (-1, 3)}
    clean = pd.DataFrame({name: random.integers(*ends, SIZE) for name, ends in ranges.items()})
    codes = {"age": 99, "size": 999, "nodes": -1, "grade": 9}
    clean = clean.astype("Int64")
    clean.loc[:14, list(codes)] = None
    draft, study = draft_of(tmp_path / "coded", labels, **clean.fillna(codes))
    assert study == draft_of(tmp_path / "clean", labels, **clean)[1]
    fields = yaml.safe_load(draft.data.read_text())["modalities"]["clinical"]["fields"]
    assert fields == {name: {"values": {str(code): None}} for name, code in codes.items()}
    assert "takes '999' as a code for missing" in str(draft)


def test_a_class_that_nearly_everyone_has_makes_no_column_a_leak(tmp_path):
    random = np.random.default_rng(0)
    labels = np.where(np.arange(500) < 480, "common", "rare")
    columns = {"age": random.integers(30, 80, 500), "stage": random.choice(["I", "II", "III"], 500)}
    _, study = draft_of(tmp_path, labels, copy=np.where(labels == "rare", "x", "y"), **columns)
    assert list(study.modalities["clinical"].fields) == ["age", "stage"]


def test_one_event_is_picked(tmp_path):
    rows = [
        f"P{n},{event},{'ab'[n % 2]},{30 + n // 2 + later}"
        for n in range(40)
        for later, event in enumerate(["base", "later"])
    ]
    (tmp_path / "t.csv").write_text("\n".join(["record_id,redcap_event_name,call,age", *rows]))
    arguments = ["init", str(tmp_path / "t.csv"), "--label=call", f"--out={tmp_path}"]
    CliRunner().invoke(build_app(), [*arguments, "--rows", "redcap_event_name=base"])
    assert check(tmp_path / "study.yaml", tmp_path / "data.yaml").patients.loc["Total", "Any"] == 40
