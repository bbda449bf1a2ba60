"""What a run keeps outside the model folder, so that the fusion can be fitted again later."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mmsub._util.errors import MmsubError
from mmsub._util.files import read_stored_json, replacing, write_json
from mmsub.federation.bundle import ArrayBundle
from mmsub.learning.base import Trained
from mmsub.learning.training import FeatureSchema
from mmsub.study import Study
from mmsub.trained.model_folder import load_model

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Earlier:
    """Modality models of an earlier run, which a new run takes as they are."""

    models: Mapping[str, Trained]
    layouts: Mapping[str, FeatureSchema]


def save_state(folder: Path, study: Study, models: Mapping[str, Trained]) -> None:
    with replacing(folder) as temporary:
        temporary.mkdir()
        cross_fitted = [name for name, model in models.items() if model.held_out is not model.final]
        for name in cross_fitted:
            models[name].held_out.save(temporary / f"{name}.safetensors")
        state = {
            "format_version": FORMAT_VERSION,
            "seed": study.seed,
            "cross_fitted": cross_fitted,
            "summaries": {name: model.summary for name, model in models.items()},
        }
        write_json(temporary / "state.json", state)


def load_earlier(run: Path, study: Study) -> Earlier:
    """The models of the run in the folder `run` whose sections `study` leaves unchanged."""
    if run.name == "model" and not (run / "state").exists():
        run = run.parent
    state = read_stored_json(run / "state" / "state.json", FORMAT_VERSION, what="a run's state")
    model = load_model(run / "model")
    before = model.study.model_copy(update={"seed": state["seed"]})
    for key in ("classes", "seed", "inner_folds", "privacy"):
        if getattr(before, key) != getattr(study, key):
            raise MmsubError(
                f"The models in {run} were trained with {key}: {getattr(before, key)}. Give the "
                "study the same, or train from the start."
            )
    incidental = {"optional", "budget_weight"}
    models = {
        name: Trained(
            final,
            ArrayBundle.load(run / "state" / f"{name}.safetensors")
            if name in state["cross_fitted"]
            else final,
            state["summaries"][name],
        )
        for name, final in model.modalities.items()
        if name in study.modalities
        and study.modalities[name].model_dump(exclude=incidental)
        == before.modalities[name].model_dump(exclude=incidental)
    }
    return Earlier(models, {name: model.layouts[name] for name in models})
