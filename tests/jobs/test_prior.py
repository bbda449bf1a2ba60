"""Starting from a public model."""

from functools import partial

import numpy as np
import pytest

from mmsub import MmsubError
from mmsub.deployment.description import describe
from mmsub.jobs.train.prior import as_prior, load_prior
from mmsub.jobs.train.stages import train
from mmsub.study import load_study
from mmsub_server.coordinator import Coordinator
from mmsub_simulation.hospitals import federate, open_gates
from tests.released.conftest import released  # noqa: F401
from tests.support import fused_probabilities, make_cohort, make_study, run

WIDTHS = {"x": 40, "y": 20}
FRESH = make_cohort(2000, WIDTHS, absent=0, seed=9)
PRIVATE = make_study(**{"privacy.epsilon": 2})


@pytest.fixture(scope="module")
def public():
    study = make_study(**{"fusion.contrasts": [["a", "b"]]})
    return run(study, make_cohort(600, WIDTHS, sites=1, seed=5)).model


def started(study, cohort, model):
    prior = as_prior(model, study)
    return federate(open_gates(study, cohort, prior=prior), partial(train, prior=prior))


def loss(model):
    return -np.log(model.probabilities(model.outputs(FRESH))[np.arange(2000), FRESH.labels]).mean()


def test_with_no_gradient_the_model_is_the_prior(public, monkeypatch):
    monkeypatch.setattr("mmsub.privacy.mechanism.Draws.normal", lambda _, size: np.zeros(size))
    for kind in (
        "models.linear.private.PrivateGradient",
        "fusion.weighted_logits.private.PrivateFusionGradient",
    ):
        monkeypatch.setattr(f"mmsub.{kind}.rows", lambda *arguments: iter(()))
    model = started(PRIVATE, make_cohort(200, WIDTHS), public).model
    assert fused_probabilities(model, FRESH) == pytest.approx(fused_probabilities(public, FRESH))


@pytest.mark.parametrize("study", [PRIVATE, make_study()], ids=["private", "exact"])
def test_a_small_study_gains_from_a_prior(public, study, monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr("mmsub.privacy.mechanism.Draws.normal", lambda _, n: random.normal(size=n))
    known = make_cohort(150, WIDTHS)
    assert loss(started(study, known, public).model) < loss(run(study, known).model) - 0.03


def test_its_digest_is_approved_and_on_the_card(public, tmp_path):
    public.save(tmp_path / "model")
    prior, known = load_prior(tmp_path, PRIVATE), make_cohort(300, WIDTHS)
    assert prior.digest == as_prior(public, PRIVATE).digest
    gates = open_gates(PRIVATE, known, prior=prior)
    assert prior.digest[:24] in describe(gates[0].agreement, "site0")
    with pytest.raises(MmsubError, match="differ in their prior"):
        federate(gates, train)
    assert prior.digest in started(PRIVATE, known, public).model.card


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"classes": ["b", "a", "c"]}, "same order"),
        ({"modalities.x.range": [0, 1]}, "other features or ranges"),
        ({"modalities": {"z": {"kind": "table", "range": [0, 1]}}}, "in common"),
    ],
)
def test_a_prior_of_another_study_is_refused(public, keys, cause):
    with pytest.raises(MmsubError, match=cause):
        as_prior(public, load_study(PRIVATE, keys))


def test_other_features_are_found_before_any_privacy_is_spent(public):
    prior = as_prior(public, PRIVATE)
    gates = open_gates(PRIVATE, make_cohort(), prior=prior)
    with pytest.raises(MmsubError, match="differ from the prior's"):
        federate(gates, partial(train, prior=prior))
    assert gates[0].store.ledger.epsilon == 0


def test_the_coordinator_keeps_the_prior_that_it_proposed(released):  # noqa: F811
    folder = released("deployment")
    coordinator = Coordinator(folder / "coordinator")
    agreement = coordinator.propose(prior=next(folder.glob("north/results/*/model")))
    kept = coordinator.prior_folder(agreement.prior)
    assert load_prior(kept, agreement.study).digest == agreement.prior
    assert coordinator.propose(again=True).prior == agreement.prior
    assert coordinator.propose().prior is None
