"""The release's model folders and run state."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import mmsub
from mmsub_simulation import simulate

SLIDES = ("h5py", "cv2", "openslide")
NEEDS = {
    "linear": (),
    "private_linear": (),
    "weighted_logits": (),
    "simple_ensemble": (),
    "max_model": (),
    "weighted_ensemble": (),
    "slide_linear": SLIDES,
    "mlp": ("torch",),
    "private_mlp": ("torch",),
    "snn": ("torch",),
    "meta_learner": ("torch",),
    "intermediate": ("torch",),
    "transformer": ("torch",),
    "attention": ("torch", *SLIDES),
    "patches": ("torch", *SLIDES),
    "pna": ("torch", "torch_geometric", *SLIDES),
    "pna_batch_norm": ("torch", "torch_geometric", *SLIDES),
    "text": ("torch", "transformers"),
    "backbone": ("torch", "timm", *SLIDES),
}


def assert_holds(found, stored):
    """A later release may add keys, and may lose or change none."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    else:
        assert found == stored


@pytest.mark.parametrize("name", NEEDS)
def test_a_model_predicts_as_it_did(name, released, assert_predicts):
    for module in NEEDS[name]:
        pytest.importorskip(module)
    run, data = released(f"models/{name}"), released("patients") / f"{name}.yaml"
    model = mmsub.load_model(run / "model")
    stored = json.loads((run / "model" / "model.json").read_bytes())
    assert_holds(model.study.model_dump(mode="json"), stored["study"])
    # Networks compute in 32 bits, which processors round differently.
    tolerance = 2e-5 if "torch" in NEEDS[name] else 1e-7
    assert_predicts(mmsub.predict(model, data), run / "predictions.csv", tolerance)


@pytest.mark.parametrize("name", ["weighted_logits", "private_linear", "mlp"])
def test_a_new_run_keeps_the_models_of_a_stored_one(name, released, tmp_path):
    if name == "mlp":
        pytest.importorskip("torch")
    run, out = released(f"models/{name}"), tmp_path / "again"
    simulate(run / "study.yaml", released("training") / "data.yaml", out, start_from=run)
    record = json.loads((out / "run.json").read_bytes())
    for modality in ("clinical", "assay"):
        assert record["modalities"][modality]["reused"]
        path = f"model/modalities/{modality}.safetensors"
        np.testing.assert_equal(load_file(out / path), load_file(run / path))
    for path in run.glob("state/*.safetensors"):
        np.testing.assert_equal(load_file(out / "state" / path.name), load_file(path))


def test_a_stored_run_remembers_its_seed(released):
    pytest.importorskip("torch")
    run, data = released("models/mlp"), released("training") / "data.yaml"
    with pytest.raises(mmsub.MmsubError, match="seed: 7"):
        simulate(run / "study.yaml", data, overrides={"seed": 0}, start_from=run)
