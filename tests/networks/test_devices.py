"""These hold with or without a GPU. With one, the networks run on it."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from mmsub._util.device_names import VARIABLE
from mmsub._util.devices import pick_device
from mmsub._util.errors import MmsubError
from mmsub.cli import build_app
from mmsub.data.loading import read_cohort
from mmsub.models.mlp import Mlp
from mmsub.networks.torch import running
from mmsub.study import load_study
from tests.networks.test_trainer import COHORT, FULL_BATCH_SGD, study_of, study_with, weights_of
from tests.support import make_cohort, make_study, run

ABSENT = "cuda:99"


def on(device, cohort):
    inputs = {name: replace(own, device=device) for name, own in cohort.inputs.items()}
    return replace(cohort, inputs=inputs)


def test_the_command_line_overrules_the_data_file_which_overrules_the_study(monkeypatch):
    asked = []
    monkeypatch.setattr(
        running, "pick_device", lambda name: asked.append(name) or pick_device("cpu")
    )
    study = load_study(study_with(rounds=1), {"device": "cuda"})
    model = run(study, on("cuda:1", COHORT)).model
    assert set(asked) == {"cuda:1"}
    model.outputs(COHORT)
    assert asked[-1] == "cuda"
    monkeypatch.setenv(VARIABLE, "CPU")
    assert pick_device("cuda:1").type == "cpu"


def test_a_fusion_network_runs_on_the_sites_device_too():
    study = make_study(fusion={"kind": "meta_learner", "rounds": 1}, device="cuda")
    assert run(study, on("cpu", make_cohort(sites=2))).model.fusion["weights"].any()


@pytest.mark.parametrize(
    "command",
    ["predict", "explain", "validate", "slides", "simulate", "evaluate", "compare", "client run"],
)
def test_each_command_that_runs_a_network_takes_a_device(command, monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, "auto")
    monkeypatch.chdir(tmp_path)
    CliRunner().invoke(build_app(), [*command.split(), "--device", "cuda:3"])
    assert os.environ[VARIABLE] == "cuda:3"


def test_a_device_that_is_not_there_is_named_before_any_private_step(caplog):
    study = load_study(study_with(private_rate=1), {"privacy.epsilon": 8})
    with pytest.raises(MmsubError, match="did not answer"):
        run(study, on(ABSENT, COHORT))
    assert f"asked to use {ABSENT}" in caplog.text and "left out" not in caplog.text


def test_the_data_file_names_the_device(tmp_path):
    (tmp_path / "x.csv").write_text("patient_id,a,b\nP1,1,2\nP2,3,5\n")
    data, study = {"modalities": {"x": tmp_path / "x.csv"}}, make_study(["x"])
    cohort = read_cohort(study, data | {"device": "CUDA:1"}, for_training=False)
    assert cohort.inputs["x"].device == "cuda:1"
    with pytest.raises(MmsubError, match="'gpu' is not a device"):
        read_cohort(study, data | {"device": "gpu"}, for_training=False)


def test_sites_on_different_devices_train_the_model_of_the_cpu():
    study = study_with(**FULL_BATCH_SGD)
    np.testing.assert_allclose(weights_of(study), weights_of(study, on("cpu", COHORT)), atol=1e-5)


class Watched(Mlp):
    """Runs out of memory past `room` patients."""

    room: int = 1000
    trouble: str = ""

    def build(self, setup, inputs, study, *, starting):
        def watch(module, batch):
            assert torch.are_deterministic_algorithms_enabled()
            assert not torch.backends.cudnn.allow_tf32 and not torch.is_autocast_enabled("cuda")
            assert torch.get_float32_matmul_precision() == "highest"
            if len(batch[0]) > self.room:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            if self.trouble and not torch.is_deterministic_algorithms_warn_only_enabled():
                raise RuntimeError(self.trouble)

        module = super().build(setup, inputs, study, starting=starting)
        module.register_forward_pre_hook(watch)
        return module


def watched(**keys):
    settings = {"kind": "mlp", "hidden": [6], "rounds": 2, "imbalance": "loss_weights"}
    return study_of(Watched(**settings, **FULL_BATCH_SGD, **keys))


def test_a_batch_that_does_not_fit_is_split_and_trains_the_same_model(caplog):
    whole = weights_of(watched())
    assert not torch.are_deterministic_algorithms_enabled() and torch.backends.cudnn.allow_tf32
    np.testing.assert_allclose(weights_of(watched(room=20)), whole, atol=1e-6)
    assert "Taking 16 patients at a time" in caplog.text


def test_a_network_that_does_not_fit_at_all_says_what_to_change(caplog):
    with pytest.raises(MmsubError):
        weights_of(watched(room=0))
    assert "--device cpu" in caplog.text


def test_an_operation_that_cannot_repeat_is_run_with_a_warning(caplog):
    weights_of(watched(trouble="pool_backward_cuda does not have a deterministic implementation"))
    assert "may not give the same result twice" in caplog.text
