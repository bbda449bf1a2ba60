"""How often each 95% interval holds the truth, in cohorts drawn from a known population."""

from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from mmsub._util.arrays import softmax
from mmsub.assessment.histograms import histograms_of, metrics_of, own_cuts, set_counts, sets_of
from mmsub.assessment.metrics import bootstrap, gain, interval, score
from mmsub.assessment.reliability import binned_log_odds, class_calibration
from mmsub.assessment.survival import survival_by_call
from mmsub.data.characteristics import Characteristics

DRAWS = 200
# With 200 draws, a true 95% falls below this about once in a thousand.
LEAST = 0.9
OVERALL = ("accuracy", "balanced_accuracy", "macro_auc")


@cache
def population(classes, strength):
    """Labels, their true probabilities, and a worse model's. The last class is rare."""
    generator = np.random.default_rng(0)
    logits = strength * generator.normal(size=(40_000, classes)) + np.linspace(1.5, -1, classes)
    labels = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)
    return labels, softmax(logits), softmax(logits + generator.normal(size=logits.shape))


def assert_covers(checks):
    held = defaultdict(list)
    for name, bounds, truth in checks:
        if bounds is not None:
            held[name].append(bounds[0] <= truth <= bounds[1])
    coverage = {name: np.mean(own) for name, own in held.items()}
    assert coverage and min(coverage.values()) >= LEAST, coverage


def cohorts(patients, draws=DRAWS):
    return np.random.default_rng(1).integers(40_000, size=(draws, patients))


@pytest.mark.parametrize(
    ("count", "strength", "patients"), [(2, 3, 30), (4, 1.8, 40), (4, 4, 80), (8, 2.5, 150)]
)
def test_exact_intervals_cover_at_a_hospitals_size(count, strength, patients):
    labels, good, worse = population(count, strength)
    classes = [*"abcdefgh"[:count]]
    rare, sets = classes[-1], good > 0.1
    truth, true_gain = score(labels, good, classes), gain(labels, good, worse)
    covered = sets_of(set_counts(labels, sets, sets[:, 0]), classes)

    def checks():
        for rows in cohorts(patients):
            own, cuts = (labels[rows], good[rows]), own_cuts(good[rows])
            counts = histograms_of(*own, cuts)
            found = metrics_of(counts, classes)["intervals"]
            yield from ((name, found[name], truth[name]) for name in (*OVERALL, "log_loss"))
            for name in ("recall", "precision", "auc"):
                yield name, found[name].get(rare), truth[name][rare]
            for name, paired in gain(*own, worse[rows]).items():
                yield f"gain in {name}", paired["interval"], true_gain[name]["value"]
            found = sets_of(set_counts(own[0], sets[rows], sets[rows, 0]), classes)["intervals"]
            yield "coverage", found["coverage"], covered["coverage"]
            yield "class", found["class_coverage"].get(rare), covered["class_coverage"][rare]
            sums = (counts["positives"], counts["everyone"], binned_log_odds(own[1], cuts))
            found = class_calibration(*(row[-1:] for row in sums), [rare], noisy=False)[rare]
            yield "slope", found["intervals"]["slope"], 1
            yield "intercept", found["intervals"]["intercept"], 0

    assert_covers(checks())


def test_noisy_intervals_cover():
    labels, good, _ = population(4, 1.8)
    cuts, generator = np.array([0.03, 0.08, 0.16, 0.3, 0.5, 0.75]), np.random.default_rng(2)
    truth = metrics_of(histograms_of(labels, good, cuts), "abcd")

    def checks():
        for rows in cohorts(250):
            counts = histograms_of(labels[rows], good[rows], cuts)
            noisy = {name: generator.normal(own, 2.5) for name, own in counts.items()}
            found = metrics_of(noisy, "abcd", dict.fromkeys(noisy, 2.5))["intervals"]
            yield from ((name, found[name], truth[name]) for name in OVERALL)
            yield "recall", found["recall"].get("d"), truth["recall"]["d"]

    assert_covers(checks())


def test_the_bootstrap_of_a_comparison_covers():
    labels, good, _ = population(2, 1.5)
    truth = score(labels, good, "ab")
    assert_covers(
        (name, interval(draws), truth[name])
        for rows in cohorts(120, 60)
        for name, draws in bootstrap(labels[rows], good[rows]).items()
    )


def test_a_survival_curves_interval_covers():
    generator, ids = np.random.default_rng(3), [*map(str, range(60))]

    def checks():
        for event, end in generator.exponential(size=(DRAWS, 2, len(ids))):
            times = dict(zip(ids, np.minimum(event, 2 * end), strict=True))
            events = dict(zip(ids, event < 2 * end, strict=True))
            about = Characteristics(time_name="t", times=times, events=events)
            curve = survival_by_call(about, ids, np.zeros(len(ids), int), "a")["groups"]["a"][
                "curve"
            ]
            yield "at 0.7", [row for row in curve if row[0] <= 0.7][-1][2:], np.exp(-0.7)

    assert_covers(checks())
