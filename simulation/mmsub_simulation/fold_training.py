"""One whole federated training for each outer fold."""

from collections.abc import Iterator

from joblib import Parallel, cpu_count, delayed

from mmsub.cohort import Cohort
from mmsub.errors import MmsubError
from mmsub.study import Study
from mmsub.types import Integers
from mmsub_server.stages import Outcome, train
from mmsub_simulation.hospitals import federate, open_gates

# A fold's time grows with its sites, and with fewer a worker takes longer to start than it saves.
_SITES_PER_WORKER = 6


def train_folds(study: Study, cohort: Cohort, fold_of: Integers) -> Iterator[Outcome]:
    """In the order of the folds, each trained without that fold's patients."""
    folds = int(fold_of.max()) + 1
    workers = min(folds, cpu_count(), len(set(cohort.sites or ())) // _SITES_PER_WORKER)
    kinds = {study.fusion.kind, *(modality.model.kind for modality in study.modalities.values())}
    # A network uses every core by itself, and may need most of the memory.
    if kinds != {"weighted_logits", "linear"}:
        workers = 1
    return Parallel(max(workers, 1), return_as="generator", max_nbytes=None)(
        delayed(_train)(study, cohort.select(fold_of != fold), fold) for fold in range(folds)
    )


def _train(study: Study, cohort: Cohort, fold: int) -> Outcome:
    try:
        return federate(open_gates(study, cohort), train)
    except MmsubError as error:
        raise MmsubError(
            f"With the patients of fold {fold} held out, training stops. If mmsub simulate works, "
            f"use more folds, or folds by patient.\n{error}"
        ) from None
