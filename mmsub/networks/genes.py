"""Every gene's call as the input of a copy-number network."""

from typing import TYPE_CHECKING

import numpy as np

from mmsub.errors import MmsubError
from mmsub.federation.question import Attached
from mmsub.federation.steps import Steps, ask
from mmsub.inputs import Inputs
from mmsub.linear.statistics import ModalityQuestion
from mmsub.modalities._genes import UNMEASURED, gene_table
from mmsub.parcel import Parcel
from mmsub.training import Training
from mmsub.types import Arrays, Floats, Integers, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study


class GeneCounts(ModalityQuestion):
    def shapes(self, study: "Study") -> Shapes:
        return dict.fromkeys(("measured", "altered"), (len(gene_table().symbols),))

    def answer(self, site: "Site") -> Arrays:
        calls = _calls(site.inputs(self.modality))
        measured = calls != UNMEASURED
        return {"measured": measured.sum(axis=0), "altered": (measured & (calls != 0)).sum(axis=0)}


class GeneMoments(ModalityQuestion):
    genes: Attached

    def shapes(self, study: "Study") -> Shapes:
        return dict.fromkeys(("sums", "squares"), self.genes["genes"].shape)

    def answer(self, site: "Site") -> Arrays:
        calls = _calls(site.inputs(self.modality))[:, self.genes["genes"]]
        return {"sums": calls.sum(axis=0), "squares": (calls * calls).sum(axis=0)}


def _calls(inputs: Inputs) -> Integers:
    return np.array(inputs.details, np.int8).reshape(len(inputs), len(gene_table().symbols))


def fit_genes(modality: str, training: Training) -> Steps[Parcel]:
    """Z-scores of the genes that no patient lacks, and that enough patients have altered."""
    if training.noise:
        # Which genes are measured is not public, and the range of a call is.
        genes = np.arange(len(gene_table().symbols))
        return Parcel({"genes": genes, "mean": np.zeros(len(genes)), "scale": np.ones(len(genes))})
    patients, floor = training.inventory.patients(modality), training.study.privacy.min_patients
    counts = yield from ask(GeneCounts(modality=modality, patients=None))
    genes = np.flatnonzero((counts["measured"] == patients) & (counts["altered"] >= floor))
    if not len(genes):
        raise MmsubError(
            f"No gene is measured in every patient and altered in {floor} or more. Give the "
            f"{modality} model 'inputs: features'."
        )
    total = yield from ask(
        GeneMoments(modality=modality, patients=patients, genes=Parcel({"genes": genes}))
    )
    mean = total["sums"] / patients
    deviation = np.sqrt((total["squares"] / patients - mean**2).clip(0))
    return Parcel({"genes": genes, "mean": mean, "scale": np.where(deviation > 0, deviation, 1)})


def gene_scores(setup: Parcel, inputs: Inputs, rows: Integers) -> Floats:
    """A gene that a new patient lacks counts as the study's mean."""
    calls = np.stack([inputs.details[row] for row in rows]).take(setup["genes"], axis=1)
    scores = (calls - setup["mean"].astype(np.float32)) / setup["scale"].astype(np.float32)
    scores[calls == UNMEASURED] = 0
    return scores


def gene_names(setup: Parcel) -> list[str]:
    symbols = gene_table().symbols
    return [symbols[gene] for gene in setup["genes"]]
