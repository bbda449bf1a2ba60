"""What a hospital would get by training alone. It runs at the site, and nothing of it is sent."""

import numpy as np

from mmsub.cohort import Cohort
from mmsub.errors import MmsubError
from mmsub.federation.agreement import Agreement, Roster, SiteCard
from mmsub.federation.site import Site
from mmsub.federation.steps import Result, Steps, together
from mmsub.inventory import take_inventory
from mmsub.layout import agree_on_layouts
from mmsub.outputs import compute_outputs
from mmsub.parcel import Parcel
from mmsub.privacy.settings import Privacy
from mmsub.probabilities import log_prior, softmax
from mmsub.study import Study
from mmsub.training import Training
from mmsub.types import Floats, Integers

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
        finals, fusion = _run(_train(study, known), Site("alone", study, known))
        outputs = compute_outputs(study, finals, tested)
        # A patient with none of the modalities that the site could train gets its class shares.
        prior = log_prior(np.bincount(known.labels, minlength=len(study.classes)))
        logits, usable = np.tile(prior, (len(tested), 1)), outputs.combinations > 0
        if usable.any():
            logits[usable] = study.fusion.logits(fusion, outputs.take(usable), study)
        probabilities[folds == fold] = softmax(logits)
    return probabilities


def _train(study: Study, cohort: Cohort) -> Steps[tuple[dict[str, Parcel], Parcel]]:
    sizes = {name: len(cohort.inputs.get(name, ())) for name in study.modalities}
    held = tuple(name for name, size in sizes.items() if size >= _FEWEST_WITH_A_MODALITY)
    if not held:
        raise MmsubError(f"No modality has {_FEWEST_WITH_A_MODALITY} patients to train on here.")
    card = SiteCard(modalities=held, mask_key="0" * 64, min_sites=1)
    roster = Roster(Agreement(study=study, sites={"alone": card}, nonce=""))
    layouts = yield from agree_on_layouts(held)
    training = Training(study, roster, (yield from take_inventory(layouts, None)), {})
    work = {name: study.modalities[name].model.train(name, training) for name in held}
    models = yield from together(work)
    held_out = {name: model.held_out for name, model in models.items()}
    fusion = yield from study.fusion.train(held_out, training)
    return {name: model.final for name, model in models.items()}, fusion


def _run(steps: Steps[Result], site: Site) -> Result:
    """With one site, its answers are the totals."""
    try:
        questions = next(steps)
        while True:
            answers = [question.answer(site) for question in questions]
            site.end_round()
            totals = [{k: np.array(v, np.float64) for k, v in one.items()} for one in answers]
            questions = steps.send(totals)
    except StopIteration as finished:
        return finished.value
