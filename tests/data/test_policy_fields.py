"""A policy's `fields` holds where a table is opened, whatever a study or a plug-in declares."""

import pytest

from mmsub._util.errors import MmsubError
from mmsub.federation.agreement import Agreement
from mmsub.modalities import Modality
from mmsub.privacy.policy import Policy
from mmsub.study import load_study
from mmsub_client.folder import read_local_cohort

POLICY = Policy(fields=["Age"])


def age_in(unit):
    return {
        "kind": "clinical",
        "fields": {"age": {"type": "numerical", "range": [0, 120], "unit": unit}},
    }


def study_of(section):
    return load_study({"classes": ["A", "B"], "modalities": {"x": section}})


@pytest.fixture
def read_under_policy(tmp_path):
    def read(section, heading, mapping=""):
        (tmp_path / "t.csv").write_text(f"id,{heading}\nP1,30\nP2,40\n")
        (tmp_path / "labels.csv").write_text("id,class\nP1,A\nP2,B\n")
        (tmp_path / "data.yaml").write_text(
            "labels: {path: labels.csv, column: class}\n"
            f"modalities: {{x: {{path: t.csv, {mapping}}}}}"
        )
        cohort = read_local_cohort(study_of(section), tmp_path / "data.yaml", POLICY)
        return cohort.inputs["x"].features.tolist()

    return read


@pytest.mark.parametrize(
    ("section", "heading"),
    [
        (age_in("at HIV diagnosis"), "age at HIV diagnosis"),
        (age_in("days"), "Age (days)"),
        ({"kind": "table"}, "viral load"),
    ],
)
def test_no_other_column_is_read(read_under_policy, section, heading):
    assert read_under_policy(section, "AGE") == [[30], [40]]
    with pytest.raises(MmsubError, match="which the policy's fields lack"):
        read_under_policy(section, heading)


def test_the_site_may_name_its_own_column(read_under_policy):
    assert read_under_policy(age_in("years"), "Alter", "fields: {age: Alter}") == [[30], [40]]


def test_the_approval_lists_a_heading_that_a_unit_makes():
    modality = study_of(age_in("at HIV diagnosis")).modalities["x"]
    assert "age at HIV diagnosis" in modality.columns_read()


def test_a_plug_in_that_declares_nothing_may_read_anything():
    class Silent(Modality):
        def read(self, source, reading): ...

    sites = {"a": POLICY.card(["x"], mask_key="0" * 64)}
    agreement = Agreement(study=study_of(age_in("years")), sites=sites, nonce="")
    assert "any column" not in str(POLICY.objections(agreement, "a"))
    agreement.study.modalities["x"] = Silent(kind="silent")
    assert "x reads any column" in str(POLICY.objections(agreement, "a"))
