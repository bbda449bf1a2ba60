"""One private step on 300 made-up patients: the sum of their clipped gradients, with noise.

Ours is what the gate of a site with the default policy computes for a question that it has
admitted, from the weights as they arrived. `mmsub_whole_reply` adds reading and checking the round,
fixed point and masks. The peer is the quickest of Opacus's modes, on tensors that are already on
the device, in float32 and without its secure mode. The sums before noise are compared.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleExpandedWeights, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

from benchmarks._timing import against_the_quickest, device_parser, median_seconds
from mmsub._util.devices import pick_device
from mmsub._util.memory import keep_freed_memory
from mmsub.data.cohort import HELD_OUT_FOLD, Cohort, inner_folds
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.site import Site
from mmsub.federation.wire import Round
from mmsub.inputs import Inputs
from mmsub.jobs.base import Plan
from mmsub.learning.scaling import public_scaling
from mmsub.networks.dpsgd import PatientGradients
from mmsub.networks.network import class_statistics
from mmsub.networks.questions import Task
from mmsub.networks.torch.weights import flatten, restore
from mmsub.privacy.mechanism import clipped_sum
from mmsub.privacy.policy import Policy
from mmsub.study import load_study
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.rules import read_header
from mmsub_client.gate.store import SiteStore

_PATIENTS = 300
# The features, and the turns to time. The first has as many features as there are genes.
_NETWORKS = {"snn": (19_216, 9), "mlp": (40, 101)}
# Above this, a gradient for each patient takes gigabytes, and Opacus's other modes take seconds.
_MOST_WEIGHTS_FOR_WHOLE_GRADIENTS = 100_000


def run(arguments: list[str]) -> dict[str, Any]:
    device = device_parser(__doc__).parse_args(arguments).device
    # As a node does. It serves the peer as well.
    keep_freed_memory()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        results = {kind: _compare(kind, *sizes, device) for kind, sizes in _NETWORKS.items()}
    worst = min(results.values(), key=lambda result: result["ratio"])
    return {**results, "peer": worst["peer"], "ratio": worst["ratio"]}


def _compare(kind: str, width: int, turns: int, device: str) -> dict[str, Any]:
    gate, question = _site(kind, width, device)
    site, agreement = gate.site, gate.agreement
    plan = Plan(agreement)
    frames = Round([question], agreement=agreement.fingerprint, roster=plan.roster).frames("a")
    header = read_header(frames)
    (admitted,) = gate._inbox.open(header, frames, plan, gate._run_for(header))

    def whole_reply() -> None:
        gate.store = SiteStore()
        gate.reply(frames)

    assert question.noise
    noise, examples = question.noise, question.task.examples(site)["all"]
    ways: dict[str, Callable[[], Any]] = {
        "mmsub": lambda: gate._noisy_sum(question, noise, 3, ("", 0), admitted.batched),
        "mmsub_whole_reply": whole_reply,
    }
    ours = clipped_sum(question, site, site.members("training"), batched=admitted.batched)
    place = pick_device(device)
    module = restore(examples, question.sent).to(place)
    features = torch.tensor(examples.batcher(np.arange(_PATIENTS))[0], device=place)
    labels = torch.tensor(examples.labels, device=place)
    modes = ["ghost"] + ["hooks", "expanded"] * (len(ours) < _MOST_WEIGHTS_FOR_WHOLE_GRADIENTS)
    for mode in modes:
        theirs = torch.cat([g.ravel() for g in _opacus(mode, module, features, labels, 0)()]).cpu()
        assert np.linalg.norm(ours - theirs.numpy()) < 1e-4 * np.linalg.norm(ours)
        ways[f"opacus_{mode}"] = _opacus(mode, module, features, labels, noise.multiplier)
    return {"weights": len(ours), **against_the_quickest(median_seconds(ways, turns=turns))}


def _site(kind: str, width: int, device: str) -> tuple[Gate, PatientGradients]:
    model = {"kind": kind, "hidden": [128, 64], "dropout": 0, "private_rate": 1}
    section = {"kind": "table", "range": [-2, 2], "model": model}
    study = load_study(
        {"classes": list("abcd"), "modalities": {"x": section}, "privacy": {"epsilon": 8}}
    )
    names = [f"P{number:04}" for number in range(2 * _PATIENTS)]
    training = inner_folds(names, study) != HELD_OUT_FOLD
    names, random = np.array(names)[training][:_PATIENTS].tolist(), np.random.default_rng(0)
    calls, labels = random.integers(-2, 3, (_PATIENTS, width)), random.integers(4, size=_PATIENTS)
    cohort = Cohort(names, labels, {"x": Inputs(names, calls.astype(float), (), device=device)})
    policy, keys = Policy(), {name: X25519PrivateKey.generate() for name in "abc"}
    cards = {
        name: policy.card(cohort.inputs, mask_key=key.public_key().public_bytes_raw().hex())
        for name, key in keys.items()
    }
    agreement, site = Agreement(study=study, sites=cards, nonce=""), Site("a", study, cohort)
    scaling = public_scaling(study.modalities["x"].feature_ranges(), width)
    setup = ArrayBundle(scaling.arrays | class_statistics(np.bincount(labels)), {"modality": "x"})
    task = Task(modality="x", setup=setup, patients=3 * _PATIENTS)
    weights = ArrayBundle({"values": flatten(restore(task.examples(site)["all"]))})
    noise = Plan(agreement, Roster(agreement)).noise["modalities.x.gradients"]
    gate = Gate(site, agreement, policy=policy, mask_key=keys["a"], store=SiteStore())
    return gate, PatientGradients(task=task, weights=(weights,), clip=1, noise=noise)


def _opacus(
    mode: str, module: torch.nn.Module, features: torch.Tensor, labels: torch.Tensor, noise: float
) -> Callable[[], list[Any]]:
    module, criterion = copy.deepcopy(module), torch.nn.CrossEntropyLoss(reduction="sum")
    options = {"noise_multiplier": noise, "max_grad_norm": 1, "expected_batch_size": _PATIENTS}
    plain, summed = torch.optim.SGD(module.parameters(), lr=0), {"loss_reduction": "sum"}
    if mode == "ghost":
        wrapped = GradSampleModuleFastGradientClipping(module, max_grad_norm=1, **summed)
        optimiser = DPOptimizerFastGradientClipping(plain, **options, **summed)
        criterion = DPLossFastGradientClipping(wrapped, optimiser, criterion, **summed)
    else:
        wrapper = GradSampleModule if mode == "hooks" else GradSampleModuleExpandedWeights
        wrapped, optimiser = wrapper(module, **summed), DPOptimizer(plain, **options, **summed)

    def step() -> list[Any]:
        optimiser.zero_grad(set_to_none=True)
        criterion(wrapped(features), labels).backward()
        optimiser.pre_step()
        return [parameter.grad for parameter in module.parameters()]

    return step
