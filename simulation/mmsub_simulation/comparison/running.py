"""Cross-validating every fusion on every combination of modalities."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmsub._util.arrays import Floats, Mask, softmax
from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs, write_csv, write_text
from mmsub._util.progress import progress
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataLike
from mmsub.data.loading import read_cohort
from mmsub.jobs.train.checks import note_left_out
from mmsub.learning.base import Fusion
from mmsub.study import Study, StudyLike, load_study
from mmsub_simulation.comparison.choices import choose_combinations, choose_fusions
from mmsub_simulation.comparison.fold import fused_probabilities, model_outputs
from mmsub_simulation.comparison.saved import SavedSteps
from mmsub_simulation.comparison.tables import Entry, figures, markdown
from mmsub_simulation.outer_folds import FoldsBy, outer_folds

OUTPUTS = ("comparison.csv", "comparison.md")


@dataclass(frozen=True)
class Comparison:
    """The content of `comparison.csv` and of `comparison.md`."""

    figures: pd.DataFrame
    tables: str


def compare(
    study: StudyLike,
    data: DataLike,
    out: Path | str | None = None,
    *,
    fusions: Mapping[str, Any] | None = None,
    combinations: Sequence[str] | None = None,
    folds: int = 10,
    by: FoldsBy = "patient",
    seeds: Sequence[int] | None = None,
    only_folds: Collection[int] | None = None,
    pooled: bool = False,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Train each fold's modality models once, and fit each fusion on each combination of them.

    Each finished step is saved under `out`, and a later call takes it from there.

    Args:
        fusions: Names, each with its `fusion` section or, for one of the paper's, None. By default
            the paper's eight. Differences are taken from the last.
        combinations: Such as `cnv+image`. By default, all of two modalities or more.
        seeds: Each repeats the cross-validation, and the figures are their means.
        only_folds: Run and score only these folds, numbered from 0, and write no tables.
        pooled: Train at one site, whatever the data file's `site_column` says.
    """
    study = load_study(study, overrides)
    chosen = choose_fusions(study, fusions)
    studies = [load_study(study, {"seed": seed}) for seed in dict.fromkeys(seeds or [study.seed])]
    if out is not None:
        paths = (Path(out) / name for name in OUTPUTS)
        check_outputs(paths, overwrite=overwrite or bool(only_folds))
    cohort = read_cohort(study, data, for_training=True)
    held = [name for name in study.modalities if len(cohort.inputs.get(name, ()))]
    note_left_out(study, held)
    work = [(names, name) for names in choose_combinations(held, combinations) for name in chosen]
    tests = [
        (position, test)
        for position, own in enumerate(studies)
        for test in _test_sets(cohort, folds=folds, by=by, seed=own.seed, only=only_folds)
    ]
    if pooled:
        cohort = replace(cohort, sites=None)
    saved = SavedSteps(None if out is None else Path(out) / "steps", cohort)

    shape = (len(studies), len(cohort), len(study.classes))
    probabilities: dict[Entry, Floats] = defaultdict(lambda: np.full(shape, np.nan))
    with progress("Comparing", len(tests) * (len(held) + len(work))) as advance:
        for position, test in tests:
            own, announce = studies[position], partial(advance, 0)
            for entry, values in _run_fold(own, cohort, test, chosen, work, saved, announce):
                probabilities[entry][position, test] = values
                advance()

    reference = list(chosen)[-1]
    table = figures(cohort.labels, probabilities, reference=reference)
    comparison = Comparison(table, markdown(table, reference=reference))
    if out is not None and not only_folds:
        write_csv(Path(out) / "comparison.csv", table)
        write_text(Path(out) / "comparison.md", comparison.tables)
    return comparison


def _test_sets(
    cohort: Cohort, *, folds: int, by: FoldsBy, seed: int, only: Collection[int] | None
) -> list[Mask]:
    fold_of = outer_folds(cohort, folds=folds, by=by, seed=seed)
    numbers = range(fold_of.max() + 1)
    if only and not set(only) <= set(numbers):
        raise MmsubError(f"--only-fold must be from 0 to {numbers[-1]}.")
    return [fold_of == number for number in numbers if not only or number in only]


def _run_fold(
    study: Study,
    cohort: Cohort,
    test: Mask,
    fusions: Mapping[str, Fusion],
    work: Sequence[tuple[tuple[str, ...], str]],
    saved: SavedSteps,
    announce: Callable[[str], None],
) -> Iterator[tuple[Entry, Floats]]:
    """The test patients' probabilities. They are NaN for those who lack one of the modalities."""
    key = (study.model_dump_json(exclude={"fusion"}), test.tobytes())
    stored = saved.get(key, partial(model_outputs, study, cohort, test, announce))
    for name in study.modalities:
        if name in stored:
            alone = softmax(stored[name][test, : len(study.classes)].astype(np.float64))
            yield (name, ""), np.where(cohort.present([name])[test], alone, np.nan)
    for modalities, name in work:
        if lacking := [modality for modality in modalities if modality not in stored]:
            raise MmsubError(f"A fold has no model of {lacking[0]}. Leave it out of --combination.")
        announce(f"{name} on {'+'.join(modalities)}")
        fit = partial(
            fused_probabilities,
            study,
            cohort,
            test,
            stored,
            fusion=fusions[name],
            modalities=modalities,
        )
        fused = saved.get((*key, modalities, fusions[name].model_dump_json()), fit)
        yield ("+".join(modalities), name), fused["probabilities"]
