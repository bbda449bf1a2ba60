"""How good a model is and where it fails, in words."""

from collections.abc import Mapping
from typing import Any

from mmsub.report.numbers import is_noisy, percent

# A mean gap between confidence and accuracy that is worth a sentence, if chance cannot explain it.
_NOTABLE_GAP = 0.05


def summary(found: Mapping[str, Any], counts: Mapping[str, int] | None = None) -> list[str]:
    """From `metrics_of`. `counts` are the study's patients by class, where its own are noisy."""
    counts = counts or found["class_counts"]
    sentences = [_against_guessing(found, counts), _weakest_class(found), _calibration(found)]
    if absent := [name for name, count in counts.items() if not count and not is_noisy(found)]:
        sentences.append(
            f"No patient has the label {_either(absent)}, so the figures leave that out, and say "
            "nothing of how well the model finds it."
        )
    return [sentence for sentence in sentences if sentence]


def headline(found: Mapping[str, Any], *, in_sample: bool = False) -> str:
    """For a list of results."""
    low, high = map(percent, found["intervals"]["accuracy"])
    where = ", on its training patients" if in_sample else ""
    return f"Accuracy {percent(found['accuracy'])} ({low} to {high}){where}."


def never_called(found: Mapping[str, Any]) -> list[str]:
    """Noisy counts cannot show it."""
    if is_noisy(found):
        return []
    calls = map(sum, zip(*found["confusion"], strict=True))
    classes = zip(found["class_counts"], calls, strict=True)
    return [name for name, called in classes if not called]


def never_called_warning(found: Mapping[str, Any]) -> str:
    missed = [name for name in never_called(found) if found["class_counts"][name]]
    patients = sum(found["class_counts"][name] for name in missed)
    if not missed:
        return ""
    return (
        f"The model never calls {_either(missed)}. It misses every such patient: {patients} here."
    )


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _against_guessing(found: Mapping[str, Any], counts: Mapping[str, int]) -> str:
    commonest = max(counts, key=counts.__getitem__)
    guessing = counts[commonest] / max(sum(counts.values()), 1)
    low, high = found["intervals"]["accuracy"]
    verdict = "These patients do not show that the model beats"
    if not low <= guessing <= high:
        verdict = "That is better than" if guessing < low else "That is worse than"
    return (
        f"The model is right for {percent(found['accuracy'])} of the patients ({percent(low)} to "
        f"{percent(high)}). {verdict} always calling {commonest}, the commonest class, which is "
        f"right for {percent(guessing)}."
    )


def _weakest_class(found: Mapping[str, Any]) -> str:
    recalls = {name: recall for name, recall in found["recall"].items() if recall is not None}
    if not found["confusion"]:
        return ""
    if not recalls or recalls[weakest := min(recalls, key=recalls.__getitem__)] == 1:
        return ""
    classes = list(found["recall"])
    calls = dict(zip(classes, found["confusion"][classes.index(weakest)], strict=True))
    mistake = max((name for name in classes if name != weakest), key=calls.__getitem__)
    low, high = map(percent, found["intervals"]["recall"][weakest])
    return (
        f"It does worst on {weakest}: it finds {percent(recalls[weakest])} of those patients "
        f"({low} to {high}), and most often mistakes them for {mistake}."
    )


def _calibration(found: Mapping[str, Any]) -> str:
    if is_noisy(found):
        return ""
    sure = sum(x * size for x, _, size in found["curves"]["reliability"]) / found["patients"]
    low, high = found["intervals"]["accuracy"]
    if low <= sure <= high or abs(sure - found["accuracy"]) < _NOTABLE_GAP:
        return ""
    way = "too sure" if sure > high else "too cautious"
    return f"Its probabilities are {way}: on average it gives its call {percent(sure)}."
