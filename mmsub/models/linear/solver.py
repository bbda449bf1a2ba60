"""Solving to the pooled optimum by L-BFGS. Inner folds and penalties share the rounds."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Mask, Shapes, log_prior, log_softmax
from mmsub._util.errors import MmsubError
from mmsub.data.cohort import merge_small_folds
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Spec, Terms, flags
from mmsub.learning.base import Trained
from mmsub.learning.scaling import prepare, scaling_specs
from mmsub.learning.statistics import (
    ModalityQuestion,
    Spectrum,
    fit_scaling,
    fit_statistics,
    sketch_statistics,
)
from mmsub.learning.training import Training
from mmsub.study import Study

MOST_PENALTIES = 32
_MEMORY = 40
# Too weak to move the fit. It keeps the intercept of a class with no patient finite.
_INTERCEPT_PENALTY = 1e-2
# Decrements. The first keeps probabilities within about 0.0005 of the optimum's.
_FINAL_TOLERANCE = 1e-5
_FOLD_TOLERANCE = 1e-2
_CANDIDATE_TOLERANCE = 0.5
_FIRST_VERDICT_ROUND = 3
_FALSE_DISCOVERIES, _FEWEST_FEATURES = 0.2, 10


@cache
def contrasts(classes: int) -> Floats:
    """Classes by one fewer: an orthonormal basis of logits that sum to zero.

    The penalised optimum lies in this space, and messages are smaller in it.
    """
    return np.linalg.qr(np.eye(classes)[:, :-1] - 1 / classes).Q


class LinearGradients(ModalityQuestion):
    """The summed log-loss and its gradient, for many models at once.

    `models` holds `weights` (models by contrasts by features, with the intercept last) and
    `held_out` (models by inner folds).
    """

    scaling: Attached
    models: Attached

    def check(self, terms: Terms) -> None:
        folds = terms.study.inner_folds
        count = min(len(self.models["weights"]), MOST_PENALTIES * (folds + 1))
        terms.bundle(self.scaling, scaling_specs(self.scaling, terms.width(self.modality)))
        weights = Spec((count, terms.classes - 1, len(self.scaling["kept"]) + 1))
        terms.bundle(self.models, {"weights": weights, "held_out": flags(count, folds)})

    def shapes(self, study: Study) -> Shapes:
        count, free, _ = shape = self.models["weights"].shape
        return {
            "gradient": shape,
            "curvature": (count, free, free),
            "loss": (count,),
            "held_out_loss": (count,),
        }

    def answer(self, site: Site) -> Arrays:
        weights, held_out_folds = self.models["weights"], self.models["held_out"]
        key = ("design", self.modality, self.scaling.digest)
        design, targets = site.cached(key, lambda: self._design(site))
        count, free, width = weights.shape
        basis = contrasts(free + 1)
        held_out = held_out_folds[:, site.folds_of(self.modality)]
        used = ~held_out[:, None]

        # Patients are the last axis, so that sums over classes run on whole rows.
        logits = basis @ (weights.reshape(-1, width) @ design.T).reshape(count, free, -1)
        log_probabilities = log_softmax(logits, axis=1)
        losses = -(log_probabilities * targets).sum(axis=1)
        probabilities = np.exp(log_probabilities) * used
        expected = basis.T @ probabilities
        residuals = expected - (basis.T @ targets) * used
        spread = (basis.T * probabilities.sum(axis=2)[:, None]) @ basis
        return {
            "gradient": (residuals.reshape(count * free, -1) @ design).reshape(weights.shape),
            "curvature": spread - expected @ expected.mT,
            "loss": np.vecdot(losses, ~held_out),
            "held_out_loss": np.vecdot(losses, held_out),
        }

    def _design(self, site: Site) -> tuple[Floats, Floats]:
        scores = prepare(self.scaling, site.inputs(self.modality).features)
        targets = np.eye(len(site.study.classes))[:, site.labels_of(self.modality)]
        return np.column_stack([scores, np.ones(len(scores))]), targets


class Solver:
    """Evaluate the objectives at `trial`, hand them to `update`, and repeat.

    Arrays have one row for each problem. A line search would cost round trips, so a step that
    raises the loss is not taken: it still teaches the curvature, and the next step is shorter.
    """

    def __init__(self, start: Floats) -> None:
        self.best = start
        self.trial = start
        self.loss = np.full(len(start), np.inf)
        # Twice the fall in the loss that is still to come, by the solver's own estimate.
        self.decrement = np.full(len(start), np.inf)
        self._gradient = np.zeros_like(start)
        self._step = np.ones(len(start))
        self._pairs: list[tuple[Floats, Floats, Floats]] = []

    def update(
        self, loss: Floats, gradient: Floats, precondition: Callable[[Floats], Floats]
    ) -> Mask:
        """Choose the next `trial`, and return which problems took the last one."""
        if np.isfinite(self.loss).all():
            moved, turned = self.trial - self.best, gradient - self._gradient
            curvature = np.vecdot(moved, turned)
            weight = np.divide(1, curvature, out=np.zeros_like(curvature), where=curvature > 1e-10)
            self._pairs = [*self._pairs[1 - _MEMORY :], (moved, turned, weight)]
        # The allowance is for the rounding of totals.
        taken = loss <= self.loss + 1e-6
        self.best = np.where(taken[:, None], self.trial, self.best)
        self.loss = np.where(taken, loss, self.loss)
        self._gradient = np.where(taken[:, None], gradient, self._gradient)
        self._step = np.where(taken, 1, self._step / 2)
        direction = self._direction(precondition)
        self.decrement = np.vecdot(direction, self._gradient)
        self.trial = self.best - self._step[:, None] * direction
        return taken

    def keep(self, problems: Mask) -> None:
        for name in ("best", "trial", "loss", "decrement", "_gradient", "_step"):
            setattr(self, name, getattr(self, name)[problems])
        self._pairs = [(a[problems], b[problems], c[problems]) for a, b, c in self._pairs]

    def _direction(self, precondition: Callable[[Floats], Floats]) -> Floats:
        direction = self._gradient.copy()
        coefficients = []
        for moved, turned, weight in reversed(self._pairs):
            coefficients.append(weight * np.vecdot(moved, direction))
            direction -= coefficients[-1][:, None] * turned
        direction = precondition(direction)
        for moved, turned, weight in self._pairs:
            correction = coefficients.pop() - weight * np.vecdot(turned, direction)
            direction += correction[:, None] * moved
        return direction


def solve(
    modality: str, training: Training, *, penalties: Sequence[float], max_rounds: int
) -> Steps[Trained]:
    """Choose among `penalties`, which are per feature, by the loss on inner folds.

    They pull the weights towards those of a public start, or else towards zero.
    """
    held_out, sizes = _splits(modality, training)
    prior = log_prior(training.inventory.modality_classes[modality])
    most = training.study.modalities[modality].most_features()
    if most is not None and training.inventory.layouts[modality].width > most:
        scaling, spectrum, used = yield from _choose_features(modality, training, most)
    else:
        scaling, spectrum = yield from fit_statistics(modality, training)
        used = np.ones((len(held_out), len(scaling["kept"])), dtype=bool)
    basis, width = contrasts(len(prior)), len(scaling["kept"])
    anchor = np.zeros((basis.shape[1], width + 1))
    anchor[:, -1] = prior @ basis
    if start := training.starts.get(modality):
        _, ours, theirs = np.intersect1d(scaling["kept"], start["kept"], return_indices=True)
        rescaled = scaling["scale"][ours] / start["scale"][theirs]
        anchor[:, ours] = (start["weights"][theirs] @ basis).T * rescaled

    splits = len(held_out)
    candidates = np.unique(penalties) * used[-1].sum()
    # Each split moves only the weights of its own features, and the intercept.
    moving = np.repeat(np.pad(used, ((0, 0), (0, 1)), constant_values=True), len(anchor), axis=0)
    moving = moving.reshape(splits, -1)
    solver = Solver(np.tile(anchor.ravel(), (len(candidates) * splits, 1)))
    validation = np.zeros(len(solver.trial))
    tolerance = np.append(np.full(splits - 1, _FOLD_TOLERANCE), _FINAL_TOLERANCE)
    curve = []
    for number in range(max_rounds):
        weights = solver.trial.reshape(-1, *anchor.shape)
        models = ArrayBundle(
            {"weights": weights, "held_out": np.tile(held_out, (len(candidates), 1))}
        )
        total = yield from ask(
            LinearGradients(
                modality=modality, patients=int(sizes[:-1].min()), scaling=scaling, models=models
            )
        )
        ridge, free = np.repeat(candidates, splits), np.tile(moving, (len(candidates), 1))
        pull = (weights - anchor) * ridge[:, None, None]
        pull[..., -1] = (weights - anchor)[..., -1] * _INTERCEPT_PENALTY
        taken = solver.update(
            total["loss"] + (pull * (weights - anchor)).sum(axis=(1, 2)) / 2,
            (total["gradient"] + pull).reshape(len(weights), -1) * free,
            partial(
                _precondition,
                spectrum=spectrum,
                curvature=total["curvature"],
                ridge=ridge,
                free=free,
            ),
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
    directions = spectrum.strongest(int(sizes[:-1].sum()))
    features = int(used[-1].sum())
    return Trained(
        final=ArrayBundle(
            {**shared, "weights": fitted[-1], "directions": directions}, {"penalty": penalty}
        ),
        held_out=ArrayBundle({**shared, "weights": fitted[held_out.argmax(axis=0)]}),
        summary={
            "curve": curve,
            "penalty": penalty,
            "features": features,
            "features_dropped": training.inventory.layouts[modality].width - features,
            "fills_missing_with": "conditional mean" if "precision" in scaling else "mean",
            "held_out_log_loss": float(scores[0] / sizes.sum()),
        },
    )


def _choose_features(
    modality: str, training: Training, most: int
) -> Steps[tuple[ArrayBundle, Spectrum, Mask]]:
    """The statistics of the features that any split chose, and which of them each split uses.

    A split chooses from its own training patients, so its held-out logits stay honest. Its gradient
    at the prior holds the sum of z-scores in each class, which is all that the choice needs.
    """
    held_out, sizes = _splits(modality, training)
    scaling, _ = yield from fit_scaling(modality, training, paired=False)
    prior = log_prior(training.inventory.modality_classes[modality])
    basis = contrasts(len(prior))
    weights = np.zeros((len(held_out), basis.shape[1], len(scaling["kept"]) + 1))
    weights[..., -1] = prior @ basis
    question = LinearGradients(
        modality=modality,
        patients=int(sizes[:-1].min()),
        scaling=ArrayBundle(scaling),
        models=ArrayBundle({"weights": weights, "held_out": held_out}),
    )
    total = yield from ask(question)
    gradients = total["gradient"][..., :-1]
    # Rao's score test of each feature alone.
    statistics = (gradients * (np.linalg.pinv(total["curvature"]) @ gradients)).sum(axis=1)
    used = np.array([strongest_features(own, basis.shape[1], most) for own in statistics])
    union = used.any(axis=0)
    chosen = {name: values[union] for name, values in scaling.items()}
    found = yield from sketch_statistics(modality, training.inventory.patients(modality), chosen)
    return *found, used[:, union]


def strongest_features(statistics: Floats, degrees: int, most: int) -> Mask:
    """Those whose chi-squared statistics pass Benjamini and Hochberg's rule, within limits."""
    from scipy.special import chdtrc

    order = np.argsort(-statistics, kind="stable")
    ranks = np.arange(1, len(order) + 1)
    passed = chdtrc(degrees, statistics[order]) <= _FALSE_DISCOVERIES * ranks / len(order)
    count = min(ranks[passed].max(initial=_FEWEST_FEATURES), most)
    return np.isin(np.arange(len(order)), order[:count])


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
    gradient: Floats, *, spectrum: Spectrum, curvature: Floats, ridge: Floats, free: Mask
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
    return (axes @ np.concatenate([slopes, intercepts], axis=2)).reshape(gradient.shape) * free
