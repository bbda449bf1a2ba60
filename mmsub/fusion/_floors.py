"""The floors for a fusion that has weights of its own for each modality."""

from mmsub.errors import Problems
from mmsub.training import Training


def held_out_by_modality(training: Training) -> dict[str, int]:
    """Stops if so few held-out patients have a modality that its weights would describe them."""
    floor, problems = training.study.privacy.min_patients, Problems()
    counts = {
        name: training.inventory.held_out_with(1 << bit)
        for bit, name in enumerate(training.modalities)
    }
    for name, count in counts.items():
        if count < floor:
            problems.add(
                f"Fewer than {floor} held-out patients have {name}, too few for the "
                f"{training.study.fusion.kind} fusion. Lower inner_folds, or use simple_ensemble."
            )
    problems.raise_if_any()
    return counts
