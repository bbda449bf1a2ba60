"""What a deployed site holds, and whether that fits its card and an agreement."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from mmsub.cohort import Cohort
from mmsub.data import load_data
from mmsub.errors import MmsubError
from mmsub.federation.agreement import SiteCard
from mmsub.privacy.policy import Policy
from mmsub.progress import log
from mmsub.readers.cohort import read_cohort
from mmsub.study import Study

# Whatever the policy's floor, fewer patients than this cannot consent to be shown apart.
_FEWEST_LEFT_BEHIND = 10


def read_holdings(study: Study, data_file: Path, allowed: Collection[str] | None) -> Cohort:
    """All of the data file's patients as one site. Files of other modalities are not opened."""
    data = load_data(data_file, study)
    if data.site_modalities:
        log.warning("site_modalities is for simulations. All of %s counts as one site.", data_file)
    sources = {n: s for n, s in data.modalities.items() if allowed is None or n in allowed}
    if not sources:
        raise MmsubError(
            f"{data_file} names no modality that the study, the policy and the site's card all "
            "allow. Add one, and send the coordinator a new card."
        )
    labels = data.labels and data.labels.model_copy(update={"site_column": None})
    own = data.model_copy(update={"labels": labels, "modalities": sources, "site_modalities": {}})
    cohort = read_cohort(study, own, for_training=True)
    held = [name for name, inputs in cohort.inputs.items() if len(inputs)]
    return cohort.select(np.ones(len(cohort), dtype=bool), held)


def mismatches(card: SiteCard, cohort: Cohort, study: Study, policy: Policy) -> list[str]:
    """What the card promises and the data does not bear out."""
    found = [
        f"This site's card says that it holds {name}, but no usable patient in its data file has "
        "that. Mend the data, or send the coordinator a new card."
        for name in card.modalities
        if name in study.modalities and name not in cohort.inputs
    ]
    floor = max(policy.min_patients, _FEWEST_LEFT_BEHIND)
    if card.may_be_left_behind:
        found += [
            f"Going on without this site would show sums over its {len(inputs)} patients with "
            f"{name}, and the floor is {floor}. Write 'may_be_left_behind: false' in the policy."
            for name, inputs in cohort.inputs.items()
            if len(inputs) < floor
        ]
    return found
