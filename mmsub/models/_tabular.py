"""Networks on one row of numbers for each patient."""

from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import Field

from mmsub._util.arrays import Arrays, Floats, Integers, Shapes
from mmsub._util.errors import MmsubError
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Kinds, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms, equal_to, indices
from mmsub.inputs import Inputs
from mmsub.learning.scaling import public_scaling, scaled, scaled_with_neighbours, scaling_specs
from mmsub.learning.statistics import FeatureCounts, ModalityQuestion, fit_statistics
from mmsub.learning.training import Training
from mmsub.modalities.cnv.genes import UNMEASURED, gene_table
from mmsub.networks.model import NetworkModel
from mmsub.networks.network import Batcher, Dropout, SetupSpecs, Widths, dense_weights
from mmsub.study import Study

if TYPE_CHECKING:
    from torch import Tensor, nn

# Their genes' scores take 300 MB. With more, each batch's are worked out again.
_MOST_PATIENTS_KEPT = 4096


class TabularNetwork(NetworkModel):
    """Hidden layers, whose last is the representation, and a linear head.

    Attributes:
        inputs: `auto` is every gene for copy number, and otherwise the compact features.
        max_missing: A feature that a greater share of the study's patients lack is dropped.
        neighbours: How many of a site's own training patients fill a missing value. With 0, and
            for any other patient, it is the mean given the patient's other values.
    """

    row_per_patient = True
    self_normalising: ClassVar[bool]

    hidden: Widths
    dropout: Dropout
    inputs: Literal["auto", "features"] = "auto"
    max_missing: float = Field(default=0.75, ge=0, le=1)
    neighbours: int = Field(default=5, ge=0)

    def set_up(self, modality: str, training: Training) -> Steps[ArrayBundle]:
        if self._takes_genes(modality, training.study):
            return fit_genes(modality, training)
        return fit_features(modality, training, max_missing=self.max_missing)

    def questions(self) -> Kinds:
        return (*super().questions(), GeneCounts, GeneMoments)

    def setup_specs(self, setup: ArrayBundle, modality: str, terms: Terms) -> SetupSpecs:
        genes, width = self._takes_genes(modality, terms.study), terms.width(modality)
        if terms.private:
            ranges = terms.study.modalities[modality].feature_ranges()
            return equal_to((_all_genes() if genes else public_scaling(ranges, width)).arrays), {}
        if genes:
            return scaling_specs(setup, len(gene_table().symbols), index="genes"), {}
        return scaling_specs(setup, width), {}

    def build(
        self, setup: ArrayBundle, inputs: Inputs, study: Study, *, starting: bool
    ) -> nn.Module:
        from mmsub.networks.torch.layers import Classifier, skipping_initialisation

        with skipping_initialisation(not starting):
            return Classifier(
                len(setup["genes" if "genes" in setup else "kept"]),
                self.hidden,
                len(study.classes),
                dropout=self.dropout,
                self_normalising=self.self_normalising,
            )

    def batcher(
        self, setup: ArrayBundle, inputs: Inputs, study: Study, *, learning: bool
    ) -> Batcher:
        if "genes" in setup:
            if len(inputs) > _MOST_PATIENTS_KEPT:
                return lambda rows: (gene_scores(setup, inputs, rows),)
            scores = gene_scores(setup, inputs, np.arange(len(inputs)))
        elif learning and self.neighbours:
            scores = scaled_with_neighbours(setup, inputs.features, self.neighbours)
        else:
            scores = scaled(setup, inputs.features)
        return lambda rows: (scores[rows],)

    def differentiable(
        self, fitted: ArrayBundle, inputs: Inputs, study: Study
    ) -> tuple[nn.Module, Tensor, list[str]]:
        """The module in evaluation mode on the CPU, its scaled input, and each column's name.

        An input of zero is the study's mean, or under differential privacy the middle of a range.
        """
        import torch

        from mmsub.networks.torch.weights import restore

        examples = self.examples(fitted, inputs, study)
        (scores,) = examples.batcher(np.arange(len(inputs)))
        if "genes" in fitted:
            names = gene_names(fitted)
        else:
            names = [inputs.feature_names[column] for column in fitted["kept"]]
        module = restore(examples, fitted["weights"]).eval()
        shift = torch.tensor(examples.prior_shift, dtype=torch.float32)
        module.register_forward_hook(lambda _module, _scores, logits: logits + shift)
        return module, torch.from_numpy(scores), names

    def hidden_weights(self, modality: str, study: Study, width: int) -> int:
        first = len(gene_table().symbols) if self._takes_genes(modality, study) else width
        return dense_weights(first, *self.hidden)

    def _takes_genes(self, modality: str, study: Study) -> bool:
        return self.inputs == "auto" and study.modalities[modality].kind == "cnv"


class GeneCounts(ModalityQuestion):
    def shapes(self, study: Study) -> Shapes:
        return dict.fromkeys(("measured", "altered"), (len(gene_table().symbols),))

    def answer(self, site: Site) -> Arrays:
        calls = _calls(site.inputs(self.modality))
        measured = calls != UNMEASURED
        return {"measured": measured.sum(axis=0), "altered": (measured & (calls != 0)).sum(axis=0)}


class GeneMoments(ModalityQuestion):
    genes: Attached

    def check(self, terms: Terms) -> None:
        genes = indices(self.genes["genes"], below=len(gene_table().symbols))
        terms.bundle(self.genes, {"genes": genes})

    def shapes(self, study: Study) -> Shapes:
        return dict.fromkeys(("sums", "squares"), self.genes["genes"].shape)

    def answer(self, site: Site) -> Arrays:
        calls = _calls(site.inputs(self.modality))[:, self.genes["genes"]]
        return {"sums": calls.sum(axis=0), "squares": (calls * calls).sum(axis=0)}


def _calls(inputs: Inputs) -> Integers:
    return np.array(inputs.details, np.int8).reshape(len(inputs), len(gene_table().symbols))


def _all_genes() -> ArrayBundle:
    """Which genes are measured is not public, and the range of a call is."""
    count = len(gene_table().symbols)
    return ArrayBundle(
        {"genes": np.arange(count), "mean": np.zeros(count), "scale": np.ones(count)}
    )


def fit_genes(modality: str, training: Training) -> Steps[ArrayBundle]:
    """Z-scores of the genes that no patient lacks, and that enough patients have altered."""
    if training.noise:
        return _all_genes()
    patients, floor = training.inventory.patients(modality), training.study.privacy.min_patients
    counts = yield from ask(GeneCounts(modality=modality, patients=None))
    genes = np.flatnonzero((counts["measured"] == patients) & (counts["altered"] >= floor))
    if not len(genes):
        raise MmsubError(
            f"No gene is measured in every patient and altered in {floor} or more. Give the "
            f"{modality} model 'inputs: features'."
        )
    total = yield from ask(
        GeneMoments(modality=modality, patients=patients, genes=ArrayBundle({"genes": genes}))
    )
    mean = total["sums"] / patients
    deviation = np.sqrt((total["squares"] / patients - mean**2).clip(0))
    return ArrayBundle(
        {"genes": genes, "mean": mean, "scale": np.where(deviation > 0, deviation, 1)}
    )


def gene_scores(setup: ArrayBundle, inputs: Inputs, rows: Integers) -> Floats:
    """A gene that a new patient lacks counts as the study's mean."""
    calls = _calls(inputs.take(rows)).take(setup["genes"], axis=1)
    scores = (calls - setup["mean"].astype(np.float32)) / setup["scale"].astype(np.float32)
    scores[calls == UNMEASURED] = 0
    return scores


def gene_names(setup: ArrayBundle) -> list[str]:
    symbols = gene_table().symbols
    return [symbols[gene] for gene in setup["genes"]]


def fit_features(modality: str, training: Training, *, max_missing: float) -> Steps[ArrayBundle]:
    """What `scaled` takes. Features that more than `max_missing` of patients lack are dropped."""
    width = training.inventory.layouts[modality].width
    if training.noise:
        return public_scaling(training.study.modalities[modality].feature_ranges(), width)
    counts = yield from ask(FeatureCounts(modality=modality, patients=None, width=width))
    missing = 1 - counts["observed"] / training.inventory.patients(modality)
    statistics, _ = yield from fit_statistics(modality, training)
    used = missing[statistics["kept"]] <= max_missing
    if not used.any():
        raise MmsubError(
            f"Every feature of {modality} is missing for over {max_missing:.0%} of patients. Raise "
            "its model's max_missing."
        )
    arrays = {name: statistics[name][used] for name in ("kept", "mean", "scale")}
    if "precision" in statistics:
        covariance = np.linalg.inv(statistics["precision"])
        arrays["precision"] = np.linalg.inv(covariance[np.ix_(used, used)])
    return ArrayBundle(arrays)
