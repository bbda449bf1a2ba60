from dataclasses import replace

import numpy as np
import pytest

from mmsub.federation.question import PatientSum
from mmsub.federation.site import Site
from mmsub.jobs.train.plan import plan_privacy
from mmsub.learning.statistics import PrivateMean
from mmsub.networks.dpsgd import PatientGradients
from mmsub.networks.torch.weights import batch_norms, restore
from mmsub.privacy.mechanism import clipped_sum
from tests.models.maps import cohort_of, draw_patients, pna_study
from tests.support import run_recording_totals

STUDY = pna_study(
    {"private_steps": 2, "private_rate": 1, "clip": 0.1, "normalisation": "batch"},
    **{"privacy.epsilon": 8},
)


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    cohort = cohort_of(tmp_path_factory.mktemp("private"), draw_patients(160, seed=3, side=3))
    outcome, seen = run_recording_totals(STUDY, cohort)
    return cohort, outcome.model.modalities["graph"], [question for question, _ in seen]


def test_only_planned_noisy_sums_leave_and_nothing_mixes_patients(private_run):
    cohort, fitted, asked = private_run
    assert all(isinstance(q, PatientSum) and q.noise for q in asked if q.reads_patients)
    plan = plan_privacy(STUDY, ["graph"])
    assert [q.noise for q in asked if isinstance(q, PrivateMean | PatientGradients)] == [
        plan[f"modalities.graph.{name}"] for name in ("mean", "gradients", "gradients")
    ]
    assert np.flatnonzero(fitted["degrees"]).tolist() == [6]
    examples = STUDY.modalities["graph"].model.examples(fitted, cohort.inputs["graph"], STUDY)
    assert not batch_norms(restore(examples, fitted["weights"]), frozen=False)


@pytest.mark.parametrize("kind", [PrivateMean, PatientGradients])
def test_a_patient_with_many_extreme_graphs_moves_a_sum_by_at_most_its_sensitivity(
    private_run, tmp_path, kind
):
    question = next(question for question in private_run[2] if isinstance(question, kind))
    others = draw_patients(12, seed=4, side=3)
    ((label, (large,)),) = draw_patients(1, seed=5, side=20)
    spokes = np.arange(1, len(large))
    extreme = replace(
        large,
        features=large.features * 1e30,
        patch_features=large.patch_features * 1e30,
        edges=np.array([np.r_[spokes, 0 * spokes], np.r_[0 * spokes, spokes]]),
    )
    without, with_extreme = (
        clipped_sum(
            question,
            Site("", STUDY, cohort_of(tmp_path / str(len(patients)), patients)),
            np.ones(len(patients), bool),
            batched=True,
        )
        for patients in (others, [*others, (label, [extreme] * 5)])
    )
    moved = np.linalg.norm(with_extreme - without) / question.sensitivity()
    assert 0.5 < moved <= 1 + 1e-4
