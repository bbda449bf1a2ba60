"""Crafted weights make a last bit decide a patient's call. No other patient may move that bit."""

import numpy as np
import pytest

from mmsub.assessment.private import PrivateTallies
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.site import Site
from mmsub.models.linear.private import PrivateGradient
from mmsub.privacy.mechanism import clipped_sum
from tests.support import make_cohort, make_study, with_features

WIDTH = 245


def cancelling(scale):
    """A model that takes one feature many times, so that each logit is zero but for rounding."""
    weights = np.random.default_rng(0).normal(size=(WIDTH, 3))
    scaling = {
        "kept": np.zeros(WIDTH, int),
        "mean": np.zeros(WIDTH),
        "scale": np.full(WIDTH, scale),
    }
    scaling["precision"] = np.zeros((WIDTH, WIDTH))
    return scaling, np.vstack([weights - weights.mean(axis=0), np.zeros(3)])


def gradient():
    scaling, weights = cancelling(1e-20)
    model = ArrayBundle({"weights": weights, "emphasis": np.ones(WIDTH + 1)})
    return PrivateGradient(modality="x", patients=99, scaling=ArrayBundle(scaling), model=model)


def tallies():
    scaling, weights = cancelling(1.0)
    model = ArrayBundle({**scaling, "weights": weights, "log_prior": np.zeros(3)})
    fusion = {"combinations": [0], "weights": np.ones((1, 2, 3)), "contrasts": np.ones((1, 0, 3))}
    return PrivateTallies(
        held_out={"x": model},
        fusion=ArrayBundle(fusion, {"pairs": []}),
        combinations=(0,),
        patients=(99,),
    )


@pytest.mark.parametrize("question", [gradient(), tallies()], ids=["gradient", "tallies"])
@pytest.mark.parametrize("size", [2, 200])
def test_one_more_patient_rounds_nobody_else_differently(question, size):
    def lacking_a_value(features):
        features[0, 0] = np.nan
        return features

    study = make_study(["x"], **{"privacy.epsilon": 8})
    cohort = make_cohort(size, {"x": WIDTH})
    # The singular matrix fails for that patient, so the gate takes them all one at a time.
    failing = with_features(cohort, "x", lacking_a_value)
    without, *others = (
        clipped_sum(question, Site("a", study, own), np.ones(len(own), bool), batched=True)
        for own in (cohort.select(np.arange(size) > 0), cohort, failing)
    )
    for other in others:
        assert np.linalg.norm(other - without) / question.sensitivity() <= 1 + 1e-9
