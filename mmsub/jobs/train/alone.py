"""What a hospital would get by training alone. It runs at the site, and nothing of it is sent."""

import numpy as np

from mmsub._util.arrays import Floats, Integers, log_prior, softmax
from mmsub._util.errors import MmsubError
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import together
from mmsub.federation.runner import SingleSite
from mmsub.federation.site import Site
from mmsub.learning.base import compute_outputs, fusion_of, model_of
from mmsub.learning.training import start_training
from mmsub.study import Study
from mmsub.study.schema import Privacy

NOT_TESTED = -1
_FEWEST_PATIENTS = 30
_FEWEST_WITH_A_MODALITY = 15
# Nothing leaves the site, so it needs no noise, and no floor but against features of one patient.
_PRIVACY = Privacy(masks=False, min_patients=2)


def predict_alone(study: Study, cohort: Cohort, folds: Integers) -> Floats:
    """Each fold's probabilities from the study's recipe, trained on the site's other patients.

    The site chooses its own scaling, penalty and fusion. The result is NaN where `folds` is
    `NOT_TESTED`. Raises `MmsubError`, with the reason, where the site cannot train alone.
    """
    if len(cohort) < _FEWEST_PATIENTS:
        raise MmsubError(f"It takes {_FEWEST_PATIENTS} patients, and this site has {len(cohort)}.")
    if len(set(cohort.labels)) < 2:
        raise MmsubError("All of this site's patients are of one class.")
    # Another seed, because the study's own inner folds may be the ones that are tested.
    study = study.model_copy(update={"privacy": _PRIVACY, "seed": study.seed ^ 1})
    probabilities = np.full((len(cohort), len(study.classes)), np.nan)
    for fold in np.unique(folds[folds != NOT_TESTED]):
        known, tested = cohort.select(folds != fold), cohort.select(folds == fold)
        finals, fusion = _train(study, known)
        outputs = compute_outputs(study, finals, tested)
        # A patient with none of the modalities that the site could train gets its class shares.
        prior = log_prior(np.bincount(known.labels, minlength=len(study.classes)))
        logits, usable = np.tile(prior, (len(tested), 1)), outputs.combinations > 0
        if usable.any():
            logits[usable] = fusion_of(study).logits(fusion, outputs.take(usable), study)
        probabilities[folds == fold] = softmax(logits)
    return probabilities


def _train(study: Study, cohort: Cohort) -> tuple[dict[str, ArrayBundle], ArrayBundle]:
    sizes = {name: len(cohort.inputs.get(name, ())) for name in study.modalities}
    held = tuple(name for name, size in sizes.items() if size >= _FEWEST_WITH_A_MODALITY)
    if not held:
        raise MmsubError(f"No modality has {_FEWEST_WITH_A_MODALITY} patients to train on here.")
    runner = SingleSite(Site("alone", study, cohort))
    training = start_training(runner, held, {})
    work = {name: model_of(study, name).train(name, training) for name in held}
    models = runner.run("modality models", together(work))
    held_out = {name: model.held_out for name, model in models.items()}
    fusion = runner.run("fusion", fusion_of(study).train(held_out, training))
    return {name: model.final for name, model in models.items()}, fusion
