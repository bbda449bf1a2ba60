from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

from mmsub._util.arrays import softmax
from mmsub._util.errors import MmsubError
from mmsub.assessment.metrics import score
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.site import Site
from mmsub.learning.scaling import scaled
from mmsub.models._bags.loading import BagLoader
from mmsub.models._bags.module import AttentionHead, PatchHead
from mmsub.slides.bags import Bag
from tests.support import fused_probabilities, run

SIZES = [5, 1, 12]
FEATURES = torch.randn(sum(SIZES), 4, generator=torch.Generator().manual_seed(0))


def by_distance(bag):
    weights = 1 / np.linalg.norm(bag - bag.mean(axis=0), axis=1).clip(1e-12)
    return np.average(bag, axis=0, weights=weights)


def votes(logits):
    return (np.bincount(logits.argmax(axis=1), minlength=3) + softmax(logits).mean(0)) / (
        len(logits) + 1
    )


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ("majority_vote", lambda head, bag: votes(head(bag))),
        ("mean_logits", lambda head, bag: softmax(head(bag).mean(axis=0))),
        ("mean_probabilities", lambda head, bag: softmax(head(bag)).mean(axis=0)),
        ("mean_features", lambda head, bag: softmax(head(bag.mean(axis=0)))),
        ("distance_weighted", lambda head, bag: softmax(head(by_distance(bag)))),
    ],
)
@torch.no_grad()
def test_each_pooling_follows_its_definition(pooling, expected):
    torch.manual_seed(1)
    module = PatchHead(4, [7], 3, dropout=0, pooling=pooling)
    pooled = softmax(module(FEATURES, torch.tensor(SIZES)).numpy())
    for bag, ours in zip(FEATURES.split(SIZES), pooled, strict=True):
        theirs = expected(lambda x: module.classifier(torch.tensor(x).float()).numpy(), bag.numpy())
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@torch.no_grad()
def test_attention_depends_on_neither_the_order_of_patches_nor_other_patients():
    module = AttentionHead(4, [7], 3, dropout=0, attention=5)
    together = module(FEATURES, torch.tensor(SIZES))
    for bag, logits in zip(FEATURES.split(SIZES), together, strict=True):
        torch.testing.assert_close(module(bag.flip(0), torch.tensor([len(bag)]))[0], logits)


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "attention", "max_patches": 20},
        {"kind": "patches", "pooling": "mean_logits"},
        {
            "kind": "patches",
            "train_on": "pooled",
            "pooling": "mean_logits",
            "imbalance": "oversample",
        },
        {"kind": "patches", "train_on": "patches_then_pooled", "pooling": "mean_features"},
    ],
)
def test_heads_learn_across_sites_and_patch_scores_average_to_the_logits(synthetic, model):
    study, cohort = synthetic(
        "image", {"hidden": [16], "rounds": 8, "learning_rate": 0.02, **model}
    )
    trained = run(study, cohort).model
    held_out = cohort.select(Site("", study, cohort).members("held_out"))
    assert (
        score(held_out.labels, fused_probabilities(trained, held_out), study.classes)["macro_auc"]
        > 0.75
    )
    network, arguments = (
        study.modalities["image"].model,
        (trained.modalities["image"], held_out.inputs["image"], study),
    )
    scores = network.patch_scores(*arguments)
    assert [len(own) for own in scores] == [len(bag) for bag in held_out.inputs["image"].details]
    np.testing.assert_allclose(
        [s.mean(axis=0) for s in scores], network.logits(*arguments), atol=1e-4
    )
    assert network.represent(*arguments).shape == (len(held_out), 16)


def test_the_second_stage_trains_the_last_layer_alone(synthetic):
    settings = {"kind": "patches", "hidden": [16], "rounds": 2, "patience": None}
    first, both = (
        run(
            *synthetic("image", {**settings, "pooling": "distance_weighted", "train_on": way})
        ).model.modalities["image"]["weights"]
        for way in ("patches", "patches_then_pooled")
    )
    last = 17 * 4
    np.testing.assert_allclose(both[:-last], first[:-last], atol=1e-7)
    assert np.abs(both - first)[-last:].mean() > 1e-4


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((30, 6), {"dtype": "f4"}),
        ((1, 30, 6), {"dtype": ">f2"}),
        ((30, 6), {"dtype": "f4", "chunks": (1, 6)}),
        ((1, 30, 6), {"dtype": "f8", "compression": "gzip"}),
    ],
)
def test_a_loader_gives_drawn_patches_of_all_slides_as_scaled_does(tmp_path, shape, options):
    random, slides = np.random.default_rng(0), []
    for name in "abc":
        with h5py.File(tmp_path / name, "w", userblock_size=512) as file:
            file.create_dataset("features", data=random.normal(size=shape), **options)
        slides.append(SimpleNamespace(path=tmp_path / name))
    bags = [Bag(tuple(slides), (20, 1, 30)), Bag(tuple(slides[:1]), (9,))]
    setup = ArrayBundle({"kept": [0, 2, 5], "mean": [1.0, 0, -1], "scale": [2.0, 1, 3]})
    loader = BagLoader(setup, bags, max_patches=12)
    for _ in range(2):
        patches, sizes = loader(np.array([0, 1]))
        drawn, small = np.split(patches.read(), [12])
        assert sizes.tolist() == [12, 9]
        np.testing.assert_allclose(small, scaled(setup, bags[1].features()), atol=1e-6)
        distances = np.abs(drawn[:, None] - scaled(setup, bags[0].features())).max(axis=2)
        assert distances.min(axis=1).max() < 1e-6 and len(set(distances.argmin(axis=1))) == 12


def test_training_through_a_vote_is_refused(synthetic):
    with pytest.raises(MmsubError, match="no gradient"):
        synthetic("image", {"kind": "patches", "train_on": "pooled"})
