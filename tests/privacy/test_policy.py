from pathlib import Path

import numpy as np
import pytest

from mmsub._util.errors import MmsubError
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import Round
from mmsub.jobs.train.plan import most_rounds
from mmsub.jobs.train.stages import train
from mmsub.learning.statistics import FeatureCounts
from mmsub.learning.training import PatientCounts
from mmsub.models.linear.solver import LinearGradients
from mmsub.privacy.policy import Policy, load_policy
from mmsub.study import load_study
from mmsub_simulation.hospitals import federate
from tests.privacy.conftest import third_party_study
from tests.support import make_cohort, make_study

COUNTS = FeatureCounts(modality="x", patients=None, width=8)
TRUST = {"trust_coordinator": True}
PRIVATE = {"privacy.epsilon": 8}


class CountsOfOneSite(FeatureCounts):
    shown: tuple[str, ...]

    def singles_out(self):
        return self.shown


def test_the_example_policy_states_the_defaults():
    assert load_policy(Path(__file__).parents[2] / "configs" / "policy.example.yaml") == Policy()


@pytest.mark.parametrize(
    ("study", "policy", "code", "remedy"),
    [
        ({}, {}, Code.POLICY, "trust_coordinator: true"),
        ({"privacy.masks": False}, TRUST, Code.POLICY, "privacy.masks"),
        ({"privacy.min_patients": 5}, TRUST, Code.POLICY, "min_patients"),
        ({}, {**TRUST, "colluding_sites": 2}, Code.POLICY, "colluding_sites"),
        ({}, {**TRUST, "modalities": ["x"]}, Code.POLICY, "do not include y"),
        ({}, {**TRUST, "min_sites": 5}, Code.POLICY, "min_sites: 4"),
        ({**PRIVATE, "privacy.delta": 1e-3}, {}, Code.POLICY, "max_delta"),
        ({"privacy.epsilon": 9}, {}, Code.BUDGET, "epsilon_budget"),
    ],
)
def test_a_study_that_breaks_a_rule_is_refused(hospitals, study, policy, code, remedy):
    refusal = hospitals(make_study(**study), **policy).refusal(COUNTS)
    assert refusal.code is code
    assert remedy in str(refusal)


def test_a_field_outside_the_policy_is_refused(hospitals):
    study, cohort = load_study("tcga_brca"), make_cohort(widths={"clinical": 3})
    allowed = [name for name in study.modalities["clinical"].columns_read() if name != "age"]
    sites = hospitals(study, cohort=cohort, fields=allowed, **TRUST)
    refusal = sites.refusal(PatientCounts(modalities=("clinical",)))
    assert str(refusal) == "The policy's fields lack what clinical reads: age."


def test_a_study_cannot_reach_other_columns_under_an_allowed_name():
    def objections(section):
        study = load_study({"classes": ["a", "b"], "modalities": {"records": section}})
        policy = Policy(fields=["age", "Diagnosis age"], min_sites=1, **TRUST)
        card = policy.card(["records"], mask_key="0" * 64)
        return policy.objections(Agreement(study=study, sites={"a": card}, nonce=""), "a")

    def age(heading):
        field = {"type": "numerical", "range": [0, 120], "headings": [heading]}
        return {"kind": "clinical", "fields": {"age": field}}

    assert not objections(age("Diagnosis Age"))
    assert "Viral load" in objections(age("Viral load"))[0]
    assert "Viral load" in objections({"kind": "table", "columns": ["age", "Viral load"]})[0]
    assert "any column" in objections({"kind": "table"})[0]


def test_a_class_of_a_few_patients_needs_consent(hospitals):
    cohort = make_cohort()
    cohort = cohort.select((cohort.labels != 2) | ((cohort.labels == 2).cumsum() < 4))
    with pytest.raises(MmsubError, match="have the label c"):
        federate(list(hospitals(make_study(), cohort=cohort, **TRUST).gates.values()), train)
    consenting = hospitals(make_study(), cohort=cohort, min_patients=1, **TRUST)
    assert federate(list(consenting.gates.values()), train).record["patients"]["c"] == 3


def test_a_card_that_promises_more_than_the_policy_is_refused(hospitals):
    study = hospitals(make_study(), may_be_left_behind=True, **TRUST)
    study.policy = Policy(**TRUST)
    study.start("site0")
    assert "new card" in str(study.refusal(COUNTS))


def test_a_total_below_the_patient_floor_is_refused(hospitals):
    study = hospitals(make_study(), **TRUST)
    assert study.refusal(COUNTS.model_copy(update={"patients": 9})).code is Code.FLOORS
    assert study.ask(COUNTS.model_copy(update={"patients": 10})).size


def test_a_sites_own_figures_need_its_consent_and_must_not_expose_the_rest(hospitals):
    def question(*shown):
        return CountsOfOneSite(**COUNTS.model_dump(), shown=shown)

    study = hospitals(third_party_study(), **TRUST)
    assert study.refusal(question("site0")).code is Code.POLICY
    assert study.refusal(question("site1", "site2")).code is Code.FLOORS
    assert study.ask(question("site1")).size
    assert (
        hospitals(third_party_study(), share_own_metrics=True, **TRUST).ask(question("site0")).size
    )


def test_rounds_and_folds_beyond_the_study_are_refused(hospitals):
    study = hospitals(make_study(), **TRUST)
    assert study.refusal(COUNTS, number=most_rounds(make_study())).code is Code.BEYOND_STUDY
    assert study.refusal(COUNTS, number=1).code is Code.BEYOND_STUDY
    models = ArrayBundle({"weights": np.zeros((1, 2, 9)), "held_out": np.zeros((1, 200), bool)})
    scaling = ArrayBundle({"kept": np.arange(8), "mean": np.zeros(8), "scale": np.ones(8)})
    question = LinearGradients(modality="x", patients=50, scaling=scaling, models=models)
    assert study.refusal(question).code is Code.BEYOND_STUDY


def test_a_private_study_answers_nothing_without_enough_noise(hospitals):
    study = hospitals(make_study(**PRIVATE))
    assert study.refusal(COUNTS).code is Code.NEEDS_PRIVACY
    assert study.refusal(PatientCounts(modalities=("x",))).code is Code.NEEDS_PRIVACY


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ((b'"version":', b'"version":9'), Code.VERSION),
        ((b'"agreement":"', b'"agreement":"0'), Code.NOT_APPROVED),
        ((b'"site3"', b'"stranger"'), Code.SITES),
        ((b"FeatureCounts", b"os.system"), Code.BEYOND_STUDY),
        ((b'"width"', b'"seed":1,"width"'), Code.MALFORMED),
        ((b'"covers":[["x"]]', b'"covers":[[]]'), Code.MALFORMED),
        ((b'"width":8', b'"width":8000000000'), Code.BEYOND_STUDY),
        ((b"{", b"["), Code.MALFORMED),
    ],
)
def test_a_changed_round_is_refused(hospitals, change, code):
    study = hospitals(make_study(), **TRUST)
    header = Round(
        [COUNTS], agreement=study.agreement.fingerprint, roster=Roster(study.agreement)
    ).header
    with pytest.raises(Refusal) as raised:
        study.gates["site0"].reply([header.replace(*change)])
    assert raised.value.code is code
