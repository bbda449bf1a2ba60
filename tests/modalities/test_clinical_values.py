"""Values as hospitals write them, read with the shipped study's fields."""

import copy

import pytest

from mmsub._util.errors import MmsubError
from mmsub.study import load_study


@pytest.fixture(scope="module")
def section():
    return load_study("tcga_brca").modalities["clinical"].model_dump(mode="json")


@pytest.fixture
def records(read, section):
    def records(content, **source):
        return read("clinical", content, section=section, **source).inputs["clinical"].details

    return records


@pytest.mark.parametrize(
    ("field", "cells"),
    [
        ("age", {"90+": 90, ">89": 90, "90 or older": 90, "≥ 90 years": 90, "50-59": 54.5}),
        (
            "er_percent",
            {">90%": 95, "91\u2013100 %": 95.5, "1 to 10": 5.5, ">95": 97.5, "<5%": 2.5},
        ),
        ("er_percent", {"<1": 0, "< 1 %": 0, "90-99": 95, "80%-90%": 85, "0,5-1,5": 1}),
        ("t_stage", {"pT1c": "T1", "pT2(m)": "T2", "cT4d": "T4", "pT1mi": "T1"}),
        ("n_stage", {"pN0(sn)": "N0", "pN1a": "N1", "pN0(i+)(sn)": "N0", "pN1mi (sn)": "N1"}),
        (
            "histology",
            {
                "Infiltrating duct carcinoma, NOS": "Ductal",
                "Lobular carcinoma, NOS": "Lobular",
                "Invasive carcinoma of no special type (NST)": "Ductal",
                "Ductal/NST": "Ductal",
                "Infiltrating Carcinoma NOS": "Other",
            },
        ),
    ],
)
def test_bands_bounds_and_spellings(records, field, cells):
    rows = "".join(f"P{number}\t{cell}\n" for number, cell in enumerate(cells))
    assert [record[field] for record in records(f"id\t{field}\n{rows}")] == list(cells.values())


@pytest.mark.parametrize(
    ("field", "cell"), [("er_percent", "3+"), ("er_percent", "90-10"), ("t_stage", "ypT1")]
)
def test_what_only_looks_like_a_value_is_refused(records, field, cell):
    with pytest.raises(MmsubError, match="row 2"):
        records(f"id,{field}\nP1,{cell}\n")


def test_a_code_for_unknown_contradicts_the_status(records):
    content = "id,ER,ER %\nP1,Positive,90\nP2,Negative,99\nP3,Negative,0\n"
    with pytest.raises(MmsubError, match=r"row 3, .*Negative and er_percent 99% contr.*99: null"):
        records(content)
    mended = records(content, fields={"er_percent": {"values": {99: None}}})
    assert [record.get("er_percent") for record in mended] == [90, None, 0]


@pytest.mark.parametrize("unit", [None, "%", "fraction"])
def test_no_unit_makes_a_mix_of_fractions_and_percentages_pass(records, unit):
    content = "id,ER,ER %\nP1,Positive,0.95\nP2,Positive,0.8\nP3,Positive,95\n"
    cause = "outside the study's range" if unit == "fraction" else r"rows 2, 3, .*mixes fractions"
    with pytest.raises(MmsubError, match=cause) as caught:
        records(content, fields={"er_percent": {"unit": unit}})
    assert "unit:" not in str(caught.value)


def test_allred_scores_are_not_taken_for_percentages(records):
    content = "id,ER,ER %\nP1,Positive,8\nP2,Positive,7\nP3,Negative,0\n"
    with pytest.raises(MmsubError, match="whole number up to 8, as Allred scores are"):
        records(content)
    assert records(content, fields={"er_percent": {"unit": "%"}})[0]["er_percent"] == 8
    assert records("id,ER %\nP1,5\nP2,0\n")[0] == {"er_percent": 5}


@pytest.mark.parametrize("cell", ["999", "610"])
def test_one_odd_cell_is_no_reason_to_offer_a_unit(records, cell):
    with pytest.raises(MmsubError) as caught:
        records(f"id,age\nP1,{cell}\nP2,60\nP3,45\n")
    assert "unit:" not in str(caught.value)


@pytest.mark.parametrize(
    ("headings", "on", "off"),
    [
        ("er_status___pos,er_status___neg", 1, 0),
        ("ER (choice=Pos),ER (choice=Neg)", "Checked", "Unchecked"),
    ],
)
def test_the_ticked_box_is_the_value(records, headings, on, off):
    content = f"id,age,{headings}\nP1,50,{on},{off}\nP2,50,{off},{on}\nP3,50,{off},{off}\n"
    assert [record.get("er_status") for record in records(content)] == [
        "Positive",
        "Negative",
        None,
    ]
    with pytest.raises(MmsubError, match=r"(?i)Unknown er_status 'pos \+ neg'"):
        records(f"{content}P4,50,{on},{on}\n")


METABRIC = (
    "PATIENT_ID,ER_IHC,INFERRED_MENOPAUSAL_STATE,AGE_AT_DIAGNOSIS,RFS_STATUS,AGE_AT_DEATH\n"
    "P1,Positve,Post,61.2,0:Not Recurred,70\nP2,Negative,Pre,45.7,1:Recurred,50\n"
)
XENA = (
    "sampleID,age,metastatic_breast_carcinoma_estrogen_receptor_status,"
    "breast_carcinoma_estrogen_receptor_status,breast_carcinoma_progesterone_receptor_status,"
    "lab_proc_her2_neu_immunohistochemistry_receptor_status\n"
    "P1,61,Negative,Positive,Positive,Negative\n"
)


def test_the_shipped_study_knows_public_cohorts(records):
    assert records(METABRIC)[0] == {"er_status": "Positive", "age": 61.2, "menopause": "Post"}
    receptors = {"er_status": "Positive", "pr_status": "Positive", "her2_status": "Negative"}
    assert records(XENA) == [{"age": 61, **receptors}]


@pytest.mark.parametrize(
    ("content", "offered"),
    [
        (
            METABRIC,
            [
                "er_status: {column: 'ER_IHC', values: {Positve: Positive}}",
                "age: {column: 'AGE_AT_DIAGNOSIS'}",
                "menopause: {column: 'INFERRED_MENOPAUSAL_STATE'}",
            ],
        ),
        (
            XENA,
            [
                "er_status: {column: 'breast_carcinoma_estrogen_receptor_status'}",
                "pr_status: {column: 'breast_carcinoma_progesterone_receptor_status'}",
                "her2_status: {column: 'lab_proc_her2_neu_immunohistochemistry_receptor_status'}",
            ],
        ),
    ],
)
def test_only_the_right_columns_are_offered(refusal, section, content, offered):
    bare = copy.deepcopy(section)
    for field in bare["fields"].values():
        field.update(headings=[], aliases={})
    lines = refusal("clinical", content, section=bare).splitlines()
    assert len(lines) == len(offered)
    for line, offer in zip(lines, offered, strict=True):
        assert offer in line and "also" not in line


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"age": {"above": 1}}, "two or more fields"),
        ({"age": {"above": 1}, "er": "Negative"}, "Unknown field 'er'"),
        ({"age": {"above": 1}, "er_status": "neg"}, "give er_status any of"),
        ({"age": {}, "er_status": "Negative"}, "give age `above`"),
    ],
)
def test_a_contradiction_is_checked_in_the_study(section, rule, cause):
    with pytest.raises(MmsubError, match=cause):
        load_study(
            {
                "classes": ["A", "B"],
                "modalities": {"clinical": section | {"contradictions": [rule]}},
            }
        )


def test_a_score_is_not_offered_as_a_percentage(records):
    assert records("id,ER,ER H-score\nP1,Positive,80\n") == [{"er_status": "Positive"}]
