import numpy as np
import pandas as pd
import pytest

from mmsub._util.errors import MmsubError
from mmsub.study import load_study

LABELS = {"labels": {"path": pd.DataFrame({"id": ["P1"], "class": ["A"]}), "column": "class"}}


def test_features(read):
    inputs = read("clinical", "id,Diagnosis Age,ER status,grade\nP1,50,negative,g3\nP2,60,,\n")
    inputs = inputs.inputs["clinical"]
    assert inputs.feature_names == ["age", "er_status = Positive", "er_status = Negative", "grade"]
    np.testing.assert_array_equal(inputs.features, [[50, 0, 1, 2], [60, np.nan, np.nan, np.nan]])


def test_a_site_maps_its_headings_codes_and_units(read):
    fields = {
        "age": {"column": "Alter", "unit": "days"},
        "er_status": {"column": "ÖR", "values": {1: "Positive", 0: "Negative", 9: None}},
    }
    content = "Nr;Alter;ÖR\nP1;18262,5;1\nP2;14610;9\n"
    cohort = read("clinical", content, id_column="nr", fields=fields, not_recorded=["grade"])
    assert cohort.inputs["clinical"].details == [{"age": 50, "er_status": "Positive"}, {"age": 40}]


@pytest.mark.parametrize("data", [{}, LABELS])
def test_every_problem_is_named_at_once(refusal, data):
    message = refusal("clinical", "id,age,er_status,grade\nP1,20211,Weak,G1\n", data=data)
    assert "row 2, column 'age'" in message and "{age: {unit: days}}" in message
    assert "row 2, column 'er_status': Unknown er_status 'Weak'" in message


def test_training_needs_each_column_or_a_declaration(read, refusal):
    content = "id,age\nP1,50\n"
    assert "`not_recorded: [er_status, grade]`" in refusal("clinical", content, data=LABELS)
    assert len(read("clinical", content, data=LABELS, not_recorded=["er_status", "grade"])) == 1


def test_prediction_names_the_absent_fields(read, monkeypatch):
    warnings = []
    monkeypatch.setattr("mmsub._util.progress.log.warning", lambda *parts: warnings.append(parts))
    cohort = read("clinical", "id,age,stage\nP1,50,II\n")
    assert cohort.inputs["clinical"].details == [{"age": 50}]
    assert warnings[0][-2:] == ("er_status, grade", " Not used: 'stage'.")


@pytest.mark.parametrize(
    ("heading", "value"),
    [
        ("Estrogen receptor", "Negative"),
        ("Oestrogen receptor status", "negative"),
        ("ER_IHC", "Positive"),
        ("Patient age", "61"),
        ("Age at surgery", "61"),
    ],
)
def test_prediction_refuses_to_ignore_a_field_under_another_name(refusal, heading, value):
    assert f"but has {heading!r}" in refusal("clinical", f"id,grade,{heading}\nP1,G1,{value}\n")


@pytest.mark.parametrize(
    ("heading", "value"), [("Margin", "Negative"), ("ER antibody", "SP1"), ("ER IHC", "")]
)
def test_prediction_ignores_other_columns(read, heading, value):
    assert len(read("clinical", f"id,grade,{heading}\nP1,G1,{value}\n")) == 1


@pytest.mark.parametrize("heading", ["ER stauts", "er_statu", "Age (days)", "age_in_months"])
def test_prediction_refuses_a_near_miss(refusal, heading):
    assert f"but has {heading!r}" in refusal("clinical", f"id,grade,{heading}\nP1,G1,1\n")


def test_prediction_needs_some_field(refusal):
    assert "none of the study's fields" in refusal("clinical", "id,height\nP1,170\n")


def test_a_dash_is_never_guessed(read, refusal):
    field = {
        "type": "categorical",
        "categories": ["Pos", "Neg"],
        "aliases": {"Pos": "+", "Neg": "-"},
    }
    section = {"fields": {"er": field}}
    signs = read("clinical", "id,er\nP1,-\nP2,+\n", section=section)
    assert signs.inputs["clinical"].details == [{"er": "Neg"}, {"er": "Pos"}]
    for others in ("", "P2,Neg\n", "P2,Neg\nP3,+\n"):
        message = refusal("clinical", "id,er\nP1,-\n" + others, section=section)
        assert "could be a value or mean missing" in message


def test_fractions_are_not_taken_for_percentages(read, refusal):
    section = {"fields": {"ki67": {"type": "numerical", "unit": "%", "range": [0, 100]}}}
    content = "id,ki67\nP1,0.25\nP2,0.9\n"
    assert "unit: fraction" in refusal("clinical", content, section=section)
    cohort = read("clinical", content, section=section, fields={"ki67": {"unit": "fraction"}})
    assert cohort.inputs["clinical"].features.tolist() == [[25], [90]]


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"type": "numerical"}, "Add `range"),
        ({"type": "categorical", "categories": ["a"]}, "two or more"),
        ({"type": "ordinal", "categories": ["a", "b"], "scores": [1]}, "scores needs"),
        ({"type": "ordinal", "categories": ["a", "b"], "aliases": {"a": ["B"]}}, "two meanings"),
    ],
)
def test_a_field_is_checked_in_the_study(field, cause):
    with pytest.raises(MmsubError, match=cause):
        load_study({"classes": ["A", "B"], "modalities": {"clinical": {"fields": {"x": field}}}})


def test_the_shipped_study_survives_being_stored():
    study = load_study("tcga_brca")
    assert load_study(study.model_dump(mode="json")) == study
    clinical = study.modalities["clinical"]
    names = clinical.feature_names()
    assert clinical.feature_ranges().shape == (len(names), 2)
    assert names[clinical.field_columns()["age"]] == ["age"]


def test_a_hyphen_does_not_hide_a_field(refusal):
    section = load_study("tcga_brca").modalities["clinical"].model_dump(mode="json")
    message = refusal("clinical", "id,ER,HER-2 IHC\nP1,neg,pos\n", section=section)
    assert "her2_status, but has 'HER-2 IHC'" in message
