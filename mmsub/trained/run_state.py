"""What a run keeps outside the model folder, so that the fusion can be fitted again later."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mmsub._util.errors import MmsubError
from mmsub._util.files import replacing
from mmsub._util.stored import read_stored_json, stored_json
from mmsub.federation.bundle import ArrayBundle
from mmsub.learning.base import SPLIT, Trained
from mmsub.learning.training import FeatureSchema
from mmsub.study import Study
from mmsub.trained.model_folder import load_bundles, load_model, save_bundles

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Earlier:
    """Modality models of an earlier run, which a new run takes as they are."""

    models: Mapping[str, Trained]
    layouts: Mapping[str, FeatureSchema]


def save_state(folder: Path, study: Study, models: Mapping[str, Trained]) -> None:
    held_out = {name: one.held_out for name, one in models.items() if one.held_out is not one.final}
    with replacing(folder, durably=True) as temporary:
        state = {
            "seed": study.seed,
            "cross_fitted": list(held_out),
            "summaries": {name: model.summary for name, model in models.items()},
            "files": save_bundles(temporary, held_out),
        }
        (temporary / "state.json").write_bytes(stored_json(state, FORMAT_VERSION))


def load_earlier(run: Path, study: Study) -> Earlier:
    """The models of the run in the folder `run` whose sections `study` leaves unchanged."""
    if run.name == "model" and not (run / "state").exists():
        run = run.parent
    state = read_stored_json(run / "state" / "state.json", FORMAT_VERSION, what="a run's state")
    held_out = load_bundles(run / "state", state["cross_fitted"], state)
    model = load_model(run / "model")
    before = model.study.model_copy(update={"seed": state["seed"]})
    for key in ("classes", "seed", "inner_folds", "privacy"):
        if getattr(before, key) != getattr(study, key):
            raise MmsubError(
                f"The models in {run} were trained with {key}: {getattr(before, key)}. Give the "
                "study the same, or train from the start."
            )
    # A slide's preparation shows in the layout, which is compared later, wherever it matters.
    incidental = {"optional", "budget_weight", "preparation"}
    models = {
        name: Trained(final, held_out.get(name, final), state["summaries"][name])
        for name, final in model.modalities.items()
        if name in study.modalities
        and study.modalities[name].model_dump(exclude=incidental)
        == before.modalities[name].model_dump(exclude=incidental)
    }
    if study.is_tested_in_sample:
        models = {name: _marked(model) for name, model in models.items()}
    return Earlier(models, {name: model.layouts[name] for name in models})


def _marked(model: Trained) -> Trained:
    """A private model with no `pull` to take out can be tested only on the fold that it left."""
    if "pull" in model.held_out:
        return model
    held_out = ArrayBundle(model.held_out.arrays, model.held_out.meta | {SPLIT: True})
    return replace(model, held_out=held_out)
