"""Solving to the pooled optimum. Inner folds and candidate penalties share the rounds."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mmsub.errors import MmsubError
from mmsub.federation.steps import Steps, ask
from mmsub.folds import merge_small_folds
from mmsub.linear.gradients import LinearGradients, contrasts
from mmsub.linear.gram import Spectrum, fit_statistics
from mmsub.linear.lbfgs import Solver
from mmsub.models import Trained
from mmsub.parcel import Parcel
from mmsub.probabilities import log_prior
from mmsub.training import Training
from mmsub.types import Floats, Mask

# Too weak to move the fit. It keeps the intercept of a class with no patient finite.
_INTERCEPT_PENALTY = 1e-2
# Decrements. The first keeps probabilities within about 0.0005 of the optimum's.
_FINAL_TOLERANCE = 1e-5
_FOLD_TOLERANCE = 1e-2
_CANDIDATE_TOLERANCE = 0.5
_FIRST_VERDICT_ROUND = 3


def solve(
    modality: str, training: Training, *, penalties: Sequence[float], max_rounds: int
) -> Steps[Trained]:
    """Choose among `penalties`, which are per feature, by the loss on inner folds."""
    held_out, sizes = _splits(modality, training)
    scaling, spectrum = yield from fit_statistics(modality, training)
    prior = log_prior(training.inventory.modality_classes[modality])
    basis, width = contrasts(len(prior)), len(scaling["kept"])
    anchor = np.zeros((basis.shape[1], width + 1))
    anchor[:, -1] = prior @ basis

    splits = len(held_out)
    candidates = np.unique(penalties) * width
    solver = Solver(np.tile(anchor.ravel(), (len(candidates) * splits, 1)))
    validation = np.zeros(len(solver.trial))
    tolerance = np.append(np.full(splits - 1, _FOLD_TOLERANCE), _FINAL_TOLERANCE)
    curve = []
    for number in range(max_rounds):
        weights = solver.trial.reshape(-1, *anchor.shape)
        models = Parcel({"weights": weights, "held_out": np.tile(held_out, (len(candidates), 1))})
        total = yield from ask(
            LinearGradients(
                modality=modality, patients=int(sizes[:-1].min()), scaling=scaling, models=models
            )
        )
        ridge = np.repeat(candidates, splits)
        pull = (weights - anchor) * ridge[:, None, None]
        pull[..., -1] = (weights - anchor)[..., -1] * _INTERCEPT_PENALTY
        taken = solver.update(
            total["loss"] + (pull * (weights - anchor)).sum(axis=(1, 2)) / 2,
            (total["gradient"] + pull).reshape(len(weights), -1),
            partial(_precondition, spectrum=spectrum, curvature=total["curvature"], ridge=ridge),
        )
        validation = np.where(taken, total["held_out_loss"], validation)
        scores = validation.reshape(-1, splits).sum(axis=1)
        curve.append(float(solver.loss.reshape(-1, splits)[scores.argmin(), -1] / sizes.sum()))
        decrements = solver.decrement.reshape(-1, splits)
        if len(candidates) == 1 and (decrements < tolerance).all():
            break
        if len(candidates) > 1 and number >= _FIRST_VERDICT_ROUND:
            contenders = _contenders(scores, decrements.max(axis=1))
            candidates, problems = candidates[contenders], np.repeat(contenders, splits)
            validation = validation[problems]
            solver.keep(problems)
    else:
        raise MmsubError(
            f"The {modality} model did not converge in {max_rounds} rounds. Raise its max_rounds, "
            "or give it larger penalties."
        )

    fitted = (basis @ solver.trial.reshape(splits, *anchor.shape)).mT
    shared = {**scaling.arrays, "log_prior": prior}
    penalty = float(candidates[0])
    return Trained(
        final=Parcel({**shared, "weights": fitted[-1]}, {"penalty": penalty}),
        held_out=Parcel({**shared, "weights": fitted[held_out.argmax(axis=0)]}),
        summary={
            "curve": curve,
            "penalty": penalty,
            "features": width,
            "features_dropped": training.inventory.layouts[modality].width - width,
            "fills_missing_with": "conditional mean" if "precision" in scaling else "mean",
            "held_out_log_loss": float(scores[0] / sizes.sum()),
        },
    )


def _splits(modality: str, training: Training) -> tuple[Mask, Floats]:
    """The folds that each model holds out, and their patients. The last model holds out none."""
    sizes, floor = training.inventory.modality_folds[modality], training.study.privacy.min_patients
    groups = merge_small_folds(sizes, floor=floor)
    if len(groups) < 2:
        raise MmsubError(
            f"Only {sizes.sum()} patients have {modality}: too few for two inner folds of {floor}. "
            "Add patients, or remove the modality from the study."
        )
    held_out = np.array([np.isin(np.arange(len(sizes)), group) for group in [*groups, ()]])
    return held_out, held_out @ sizes


def _contenders(scores: Floats, decrements: Floats) -> Mask:
    """Which candidates, from the weakest penalty up, may still have the lowest held-out loss."""
    leader = int(scores.argmin())
    settled = decrements < _CANDIDATE_TOLERANCE
    order = np.arange(len(scores))
    if not settled[leader]:
        return ~settled | (order == leader)
    # Weak penalties are slow to converge, and their held-out loss is best early, not late.
    return (order == leader) | (~settled & (scores < scores[leader] + np.sqrt(decrements.clip(0))))


def _precondition(
    gradient: Floats, *, spectrum: Spectrum, curvature: Floats, ridge: Floats
) -> Floats:
    """Solve with the Hessian that the model would have if all patients had the same curvature."""
    strengths, axes = np.linalg.eigh(curvature)
    strengths = strengths.clip(0)[..., None]
    rotated = axes.mT @ gradient.reshape(*curvature.shape[:2], -1)
    slopes, intercepts = rotated[..., :-1], rotated[..., -1:]
    along = 1 / (strengths * spectrum.variances + ridge[:, None, None])
    across = 1 / (strengths * spectrum.remainder + ridge[:, None, None])
    slopes = (
        across * slopes + (slopes @ spectrum.directions * (along - across)) @ spectrum.directions.T
    )
    intercepts = intercepts / (strengths + _INTERCEPT_PENALTY)
    return (axes @ np.concatenate([slopes, intercepts], axis=2)).reshape(gradient.shape)
