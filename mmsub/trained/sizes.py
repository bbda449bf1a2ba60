"""Holding a finished model's arrays to its study, before a site runs it on any patient."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import partial

from mmsub._util.arrays import Array
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.refusal import Refusal
from mmsub.federation.terms import Spec, Terms, indices, modest
from mmsub.learning.base import fusion_of, is_built_in, model_of
from mmsub.learning.scaling import scaling_specs


def check_sizes(
    modalities: Mapping[str, ArrayBundle],
    fusion: ArrayBundle,
    calibration: ArrayBundle,
    references: Mapping[str, ArrayBundle],
    given: Terms,
) -> None:
    """It vouches for no bundle, so the gate still runs the model on one patient at a time."""
    terms = Terms(given.agreement, given.site)
    for name, fitted in modalities.items():
        terms.array(fitted, "log_prior", modest(terms.classes))
        if not terms.holds(name):
            continue
        model, width = model_of(terms.study, name), terms.width(name)
        if model.is_linear and is_built_in(model):
            weights = Spec((len(fitted["kept"]) + 1, terms.classes))
            specs = {"weights": weights, "log_prior": modest(terms.classes)}
            terms.bundle(fitted, scaling_specs(fitted, width) | specs)
        elif not model.is_linear:
            _however_trained(partial(model.check_held_out, fitted, name), terms)
        if reference := references.get(name):
            limit = {"limit": _number(reference["limit"])}
            terms.bundle(reference, scaling_specs(reference, width) | limit)
    _however_trained(partial(fusion_of(terms.study).check_fitted, fusion, len(modalities)), terms)

    combinations = indices(calibration["combinations"], below=2 ** len(modalities))
    rows, columns = combinations.shape, min(calibration["thresholds"].shape[-1], terms.classes)
    specs = {
        "combinations": combinations,
        "sharpness": Spec(rows),
        "set_sharpness": Spec(rows),
        "thresholds": Spec((*rows, columns)),
        "usual_size": _number(calibration["usual_size"]),
    }
    offsets = {"offsets": Spec((terms.classes,))} if "offsets" in calibration else {}
    terms.bundle(calibration, specs | offsets)


def _number(sent: Array) -> Spec:
    return Spec((), low=0, kind="i" if sent.dtype.kind == "i" else "f")


def _however_trained(check: Callable[[Terms], None], terms: Terms) -> None:
    """The agreement has the validation's privacy, and does not say what the training had."""
    exact, private = copy(terms), copy(terms)
    exact.private, private.private = False, True
    with suppress(Refusal):
        return check(exact)
    check(private)
