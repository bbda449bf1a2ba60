"""Two runs of each network give the same model. With a GPU, they run on it."""

import numpy as np
import pytest

from mmsub.study import load_study
from tests.models.maps import cohort_of, draw_patients, pna_study
from tests.models.test_backbone import backbone_study, prepared  # noqa: F401
from tests.models.test_text import with_encoder, write_encoder
from tests.support import make_cohort, make_study, run

BRIEF = {"rounds": 1, "private_steps": 2, "private_rate": 1}
privacy = pytest.mark.parametrize("epsilon", [None, 8], ids=["exact", "private"])


@pytest.fixture
def assert_repeats(monkeypatch, caplog):
    monkeypatch.setattr("mmsub.privacy.mechanism.stream_key", lambda *_: bytes(32))

    def check(study, cohort, epsilon=None):
        study = load_study(study, {"privacy.epsilon": epsilon})
        models = [run(study, cohort).model for _ in range(2)]
        first, second = ([*model.modalities.values(), model.fusion] for model in models)
        assert any("weights" in bundle for bundle in first)
        np.testing.assert_equal(*([dict(b.arrays) for b in own] for own in (first, second)))
        assert "same result twice" not in caplog.text

    return check


@privacy
@pytest.mark.parametrize(
    ("modality", "model"),
    [
        ("clinical", {"kind": "mlp"}),
        ("cnv", {"kind": "snn", "hidden": [8]}),
        ("image", {"kind": "attention", "max_patches": 5, "mixed_precision": True}),
        ("image", {"kind": "patches"}),
    ],
    ids=["mlp", "snn", "attention", "patches"],
)
def test_networks_on_features(assert_repeats, synthetic, modality, model, epsilon):
    assert_repeats(*synthetic(modality, BRIEF | model), epsilon)


@privacy
def test_the_graph_network(assert_repeats, tmp_path, epsilon):
    cohort = cohort_of(tmp_path, draw_patients(80, seed=3, side=3))
    assert_repeats(pna_study(BRIEF | {"private_steps": 1}), cohort, epsilon)


def test_the_text_encoder(assert_repeats, synthetic, tmp_path):
    write_encoder(tmp_path, "bert")
    assert_repeats(*with_encoder(synthetic, tmp_path, rounds=1))


def test_the_image_encoder(assert_repeats, prepared):  # noqa: F811
    assert_repeats(backbone_study({"rounds": 1}), prepared[1])


@pytest.mark.parametrize(
    "fusion",
    [
        {"kind": "meta_learner"},
        {"kind": "intermediate"},
        {"kind": "transformer", "layers": 1, "width": 8, "heads": 2},
    ],
    ids=lambda fusion: fusion["kind"],
)
def test_fusion_networks(assert_repeats, fusion):
    assert_repeats(make_study(fusion=fusion | {"rounds": 2}), make_cohort(sites=2))
