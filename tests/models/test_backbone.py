import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from mmsub._util.errors import MmsubError
from mmsub.assessment.metrics import score
from mmsub.data.loading import read_cohort
from mmsub.explanation.cohort import explain
from mmsub.federation.site import Site
from mmsub.jobs.train.plan import plan_privacy
from mmsub.models.backbone.module import RebuiltBackbone, encoder_config
from mmsub.models.backbone.pretrained import EncoderBlueprint, agree_on_encoder
from mmsub.networks.torch.weights import restore, trainable
from mmsub.slides.backbone import Backbone
from mmsub.slides.prepare import prepare_slides
from mmsub.slides.settings import PatchSettings
from mmsub.study import load_study
from mmsub.trained.model_folder import load_model
from mmsub.trained.prediction import predict
from mmsub_simulation.synthetic.slides import write_slide
from tests.support import fused_probabilities, run

PATIENTS = 36
# Only the data file's `weights` says where this encoder is.
SETTINGS = {"encoder": "local/tiny", "patch_microns": 128, "patches_per_patient": 5}


def backbone_study(model=None, **keys):
    section = {**SETTINGS, "model": {"kind": "backbone", "patience": None, **(model or {})}}
    study = {"classes": ["a", "b"], "modalities": {"image": section}, "fusion": "simple_ensemble"}
    return load_study(study, {"privacy.min_patients": 4, **keys})


def save_timm(folder, name, side, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0, **arguments)
    model.pretrained_cfg |= {"input_size": (3, side, side), "crop_pct": 1.0}
    with torch.no_grad():
        model.train()(torch.randn(4, 3, side, side))
    folder.mkdir()
    timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return folder


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The data and the cohort. One site's only patient is held out, so it trains on nobody."""
    folder = tmp_path_factory.mktemp("backbone")
    ids = [f"P{number:03}" for number in range(PATIENTS)]
    for number, patient in enumerate(ids):
        write_slide(
            folder / "slides" / f"{patient}.tiff", 2 * (number % 2), number, microns_per_pixel=2
        )
    labels = {"patient_id": ids, "label": ["a", "b"] * (PATIENTS // 2)}
    pd.DataFrame(labels).to_csv(folder / "labels.csv", index=False)
    weights = save_timm(folder / "encoder", "test_resnet", 32)
    source = {"slides": folder / "slides", "cache": folder / "cache", "weights": weights}
    data = {
        "labels": {"path": str(folder / "labels.csv"), "column": "label"},
        "modalities": {"image": {key: str(path) for key, path in source.items()}},
    }
    study = backbone_study()
    prepare_slides(study, data, workers=1)
    cohort = read_cohort(study, data, for_training=True)
    sites = [f"site{number % 3}" for number in range(PATIENTS)]
    sites[Site("", study, cohort).members("held_out").argmax()] = "alone"
    return data, replace(cohort, sites=sites), weights


@pytest.fixture(scope="module")
def half_tuned(prepared):
    study = backbone_study({"rounds": 2, "tuned_share": 0.5, "pooling": "mean_logits"})
    return study, run(study, prepared[1]).model


def module_of(study, model, cohort, *, trained=True):
    fitted = model.modalities["image"]
    examples = study.modalities["image"].model.examples(fitted, cohort.inputs["image"], study)
    return restore(examples, fitted["weights"] if trained else None)


@pytest.mark.parametrize(
    "mode", [{"train_on": "patches"}, {"train_on": "pooled", "pooling": "mean_features"}]
)
def test_the_encoder_and_the_head_learn_across_sites(prepared, mode):
    _, cohort, weights = prepared
    study = backbone_study({**mode, "rounds": 5, "learning_rate": 1e-4, "head_learning_rate": 3e-3})
    model = run(study, cohort).model
    assert score(cohort.labels, fused_probabilities(model, cohort), ["a", "b"])["macro_auc"] > 0.8
    tuned = module_of(study, model, cohort).encoder.network
    pretrained = Backbone(PatchSettings(**SETTINGS), weights).network
    assert 1e-4 < (tuned.conv1[0].weight - pretrained.conv1[0].weight).abs().max() < 1e-2


def test_the_lower_layers_and_batch_norms_statistics_stay_pretrained(prepared, half_tuned):
    _, cohort, weights = prepared
    tuned = module_of(*half_tuned, cohort).encoder.state_dict()
    pretrained = Backbone(PatchSettings(**SETTINGS), weights).state_dict()
    moved = [
        name
        for name, values in pretrained.items()
        if values.is_floating_point() and not torch.allclose(values, tuned[name], atol=1e-6)
    ]
    assert moved and not any("running" in name or "layer1" in name for name in moved)


def test_a_site_that_trains_on_nobody_starts_from_its_own_weights(prepared, half_tuned, tmp_path):
    (data, _, weights), (study, model) = prepared, half_tuned
    copy = shutil.copytree(weights, tmp_path / "copy")
    state = load_file(weights / "model.safetensors")
    save_file({name: 2 * values for name, values in state.items()}, copy / "model.safetensors")
    source = {**data["modalities"]["image"], "weights": str(copy)}
    own = read_cohort(study, {**data, "modalities": {"image": source}}, for_training=True)
    nobody = own.select(np.zeros(PATIENTS, bool))
    first = module_of(study, model, nobody, trained=False).encoder.network.conv1[0].weight
    torch.testing.assert_close(first, 2 * state["conv1.0.weight"])


def test_encoding_in_parts_gives_the_gradient_of_the_whole_bag(prepared, half_tuned):
    module = module_of(*half_tuned, prepared[1]).eval()
    pixels, sizes = torch.randint(256, (21, 32, 32, 3), dtype=torch.uint8), torch.tensor([15, 6])
    whole = module.head(
        (module.encoder(pixels)[:, module.kept] - module.mean) / module.scale, sizes
    )
    last = trainable(module.encoder)[-6:]
    ours = torch.autograd.grad(module(pixels, sizes).square().sum(), last)
    torch.testing.assert_close(
        ours, torch.autograd.grad(whole.square().sum(), last), atol=1e-4, rtol=1e-3
    )


def test_a_saved_model_predicts_without_the_pretrained_encoder(prepared, half_tuned, tmp_path):
    (data, cohort, weights), (study, model) = prepared, half_tuned
    model.save(tmp_path / "model")
    source = {key: data["modalities"]["image"][key] for key in ("slides", "cache")}
    shutil.move(weights, tmp_path / "away")
    try:
        table = predict(load_model(tmp_path / "model"), {"modalities": {"image": source}})
    finally:
        shutil.move(tmp_path / "away", weights)
    expected = model.probabilities(model.outputs(cohort))
    np.testing.assert_allclose(table[["p_a", "p_b"]], expected, atol=1e-5)
    assert str(weights.parent) not in json.dumps(model.modalities["image"].meta)

    arguments = model.modalities["image"], cohort.inputs["image"], study
    network = study.modalities["image"].model
    scores = network.patch_scores(*arguments)
    assert {own.shape for own in scores} == {(5, 2)}
    np.testing.assert_allclose(np.mean(scores, axis=1), network.logits(*arguments), atol=1e-4)


def test_explain_finds_regions_from_the_patch_scores(prepared, half_tuned):
    regions = explain(half_tuned[1], prepared[0], patients=["P000", "P001"]).regions
    assert set(regions.slide) == {"P000", "P001"} and np.isfinite(regions.score).all()


def test_an_encoder_that_its_config_does_not_describe_is_refused(tmp_path):
    folder = save_timm(tmp_path / "own", "test_resnet", 32, block_args={"attn_layer": "se"})
    with pytest.raises(MmsubError, match="cannot be rebuilt"):
        encoder_config(PatchSettings(encoder="local/own"), folder)


def test_transformers_and_encoders_with_options_can_be_rebuilt(tmp_path):
    arguments = {"depth": 1, "img_size": 32, "init_values": 0.1}
    folder = save_timm(tmp_path / "timm", "vit_tiny_patch16_224", 32, **arguments)
    settings = PatchSettings(encoder="local/own", encoder_options={"act_layer": "SiLU"})
    (block,) = RebuiltBackbone(encoder_config(settings, folder)).network.blocks
    assert isinstance(block.mlp.act, torch.nn.SiLU)

    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=24, num_hidden_layers=1, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "hf")
    processor = {"size": 28, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (tmp_path / "hf" / "preprocessor_config.json").write_text(json.dumps(processor))
    stored = encoder_config(PatchSettings(encoder="local/own"), tmp_path / "hf")
    assert str(tmp_path) not in json.dumps(stored)
    assert RebuiltBackbone(stored)(torch.zeros(2, 28, 28, 3, dtype=torch.uint8)).shape == (2, 24)


def test_an_encoder_config_cannot_name_a_file(prepared, half_tuned):
    stored = half_tuned[1].modalities["image"].meta["blueprint"]
    with pytest.raises(MmsubError, match="Cannot build"):
        RebuiltBackbone(stored | {"architecture": f"local-dir:{prepared[2]}"})
    options = {"pretrained": True, "checkpoint_path": "absent", "pretrained_cfg_overlay": {}}
    assert RebuiltBackbone(stored | {"options": options}).crop == 32


def test_sites_with_different_encoder_configs_are_stopped():
    steps, each = agree_on_encoder("image"), np.array([[49], [51]])
    next(steps)
    with pytest.raises(MmsubError, match="describe the image encoder differently"):
        steps.send([{"sites": 2, "bytes": each.sum(axis=0), "squares": (each**2).sum(axis=0)}])


def test_what_cannot_be_fine_tuned_is_refused_with_the_reason(prepared, tmp_path):
    data, cohort, _ = prepared
    with pytest.raises(MmsubError, match="too large for differential privacy"):
        plan_privacy(backbone_study(**{"privacy.epsilon": 8}), ["image"])
    with pytest.raises(MmsubError, match="no weights to fine-tune"):
        run(backbone_study(**{"modalities.image.encoder": "colour_texture"}), cohort)

    study, source = backbone_study(), data["modalities"]["image"]
    other = str(save_timm(tmp_path / "other", "test_resnet", 48))
    for changed, reason in [
        ({"cache": source["cache"]}, "Name its folder as slides"),
        ({**source, "weights": other}, "Run `mmsub slides"),
    ]:
        own = read_cohort(study, {**data, "modalities": {"image": changed}}, for_training=True)
        with pytest.raises(MmsubError, match=reason):
            EncoderBlueprint(modality="image").answer(Site("", study, own))
