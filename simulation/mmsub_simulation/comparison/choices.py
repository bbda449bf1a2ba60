"""Which fusions and which combinations of modalities are compared."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub.learning.base import Fusion, fusion_of
from mmsub.settings import unknown_name
from mmsub.study import Study, load_study

PAPER_FUSIONS: Mapping[str, dict[str, Any]] = {
    "WE": {"kind": "weighted_ensemble"},
    "SE": {"kind": "simple_ensemble"},
    "MP": {"kind": "max_model"},
    "ML": {"kind": "meta_learner"},
    "IF": {"kind": "intermediate"},
    "T": {"kind": "transformer"},
    "WL": {"kind": "weighted_logits", "bias": False},
    "WLB": {"kind": "weighted_logits", "bias": True},
}
_MOST_MODALITIES_UNASKED = 5


def choose_fusions(study: Study, asked: Mapping[str, Any] | None) -> dict[str, Fusion]:
    """A name of the paper's takes the settings of the study's own fusion, if that is the same."""
    own = study.fusion.model_dump(mode="json")
    fusions = {}
    for name, section in (asked or dict.fromkeys(PAPER_FUSIONS)).items():
        if isinstance(section, str):
            section = {"kind": section}
        if not isinstance(section, Mapping | None):
            raise MmsubError(f"Write the settings of {name} as {{kind: KIND, key: value}}.")
        if name not in PAPER_FUSIONS and "kind" not in (section or {}):
            problem = unknown_name("fusion", name, list(PAPER_FUSIONS))
            raise MmsubError(f"{problem} Name any other as NAME=KIND.")
        paper = PAPER_FUSIONS.get(name, {})
        is_own = paper and paper.items() <= own.items() and "kind" not in (section or {})
        settings = {**(own if is_own else paper), **(section or {})}
        fusions[name] = fusion_of(load_study(study, {"fusion": settings}))
        if study.privacy.epsilon is not None:
            fusions[name].releases()
    return fusions


def choose_combinations(held: Sequence[str], asked: Sequence[str] | None) -> list[tuple[str, ...]]:
    """Each is written as `cnv+image`. By default, all of two modalities or more."""
    if not asked:
        if len(held) > _MOST_MODALITIES_UNASKED:
            raise MmsubError("There are too many combinations. Name some with --combination.")
        sizes = range(2, len(held) + 1)
        return [names for size in sizes for names in itertools.combinations(held, size)]
    combinations = []
    for text in asked:
        names = [name.strip() for name in text.split("+")]
        for name in names:
            if name not in held:
                raise MmsubError(
                    f"--combination {text}: {unknown_name('modality', name, list(held))}"
                )
        combinations.append(tuple(name for name in held if name in names))
    return list(dict.fromkeys(combinations))
