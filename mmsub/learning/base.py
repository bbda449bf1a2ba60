"""What every model and every fusion provides, and running a study's models on a cohort."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Kinds, Steps
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms, modest
from mmsub.inputs import Inputs
from mmsub.learning.outputs import Outputs
from mmsub.learning.statistics import STATISTICS_QUESTIONS
from mmsub.learning.training import Training
from mmsub.privacy.accounting import Releases
from mmsub.study import Study
from mmsub.study.plugins import FusionSettings, ModelSettings, Plugin

# In a held-out model's `meta`: only the held-out fold may test it, whatever the study's group.
SPLIT = "split"


@dataclass(frozen=True)
class Trained:
    """One modality's model.

    Attributes:
        final: What ships. Its array `log_prior` is the class prior that its logits carry.
        held_out: What gives logits for patients that it was not fitted on, with a `log_prior` too.
            It stays out of the model folder. With one held-out split, it is `final`.
        summary: JSON for the report. `curve` holds the training loss of each round.
    """

    final: ArrayBundle
    held_out: ArrayBundle
    summary: dict[str, Any] = field(default_factory=dict)


class Model(ModelSettings):
    """Turns one modality's inputs into logits. Its fields are the study's `model` section."""

    # Whether its fitted `weights` are a row for each scaled feature that is `kept`, then a bias.
    is_linear: ClassVar[bool] = False

    @abstractmethod
    def train(self, modality: str, training: Training) -> Steps[Trained]:
        """Runs at the coordinator, and learns from totals alone."""

    @abstractmethod
    def logits(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> Floats:
        """Patients by classes."""

    @abstractmethod
    def represent(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> Floats:
        """The intermediate representation: one row for each patient."""

    @abstractmethod
    def most_rounds(self) -> int:
        """The most round trips that `train` can take. Sites refuse more."""

    def questions(self) -> Kinds:
        """The kinds that `train` asks. Those in a third party's own package need no listing."""
        return STATISTICS_QUESTIONS

    def check_held_out(self, held_out: ArrayBundle, modality: str, terms: Terms) -> None:
        """Check a `Trained.held_out` that a site was sent.

        Checking it whole promises that no patient's logits then depend on another patient.
        """

    def held_out_logits(
        self, held_out: ArrayBundle, inputs: Inputs, folds: Integers, study: Study
    ) -> Floats:
        """Logits of patients who were held out, given their inner folds."""
        return self.logits(held_out, inputs, study)

    def own_pull(self, held_out: ArrayBundle, inputs: Inputs, labels: Integers) -> Floats | float:
        """What each patient's own label added to those logits, where nobody could be held out."""
        return 0

    def fetch_weights(self, modality: str, folder: Path | None, study: Study) -> None:
        """Download any pretrained weights that it starts from, unless `folder` holds them."""

    def check_private_size(self, modality: str, study: Study, width: int) -> None:
        """Raise if it is too large for differential privacy on `width` features: 0 if unknown."""

    def releases(self) -> Releases:
        """What `train` releases under differential privacy, with shares that add up to 1."""
        raise MmsubError(
            f"The {self.kind} model cannot be trained with differential privacy. Choose another "
            "model, or remove privacy.epsilon."
        )


class Fusion(FusionSettings):
    """Joins the outputs of whichever modalities a patient has."""

    needs_representations: ClassVar[bool] = False

    @abstractmethod
    def train(self, held_out: Mapping[str, ArrayBundle], training: Training) -> Steps[ArrayBundle]:
        """Fit on held-out patients, given each modality's `Trained.held_out`."""

    @abstractmethod
    def logits(self, fitted: ArrayBundle, outputs: Outputs, study: Study) -> Floats:
        """Patients by classes. Each patient has at least one modality."""

    @abstractmethod
    def most_rounds(self) -> int:
        """The most round trips that `train` can take. Sites refuse more."""

    def questions(self) -> Kinds:
        """The kinds that `train` asks. Those in a third party's own package need no listing."""
        return ()

    def check_fitted(self, fitted: ArrayBundle, modalities: int, terms: Terms) -> None:
        """As `Model.check_held_out`, for what `train` gave on this many modalities."""

    def fold_in(
        self, other: Fusion, fitted: ArrayBundle, models: Mapping[str, ArrayBundle], kept: list[str]
    ) -> tuple[dict[str, ArrayBundle], Floats] | None:
        """Linear models for `kept`, and a bias, with which a private training starts at `other`.

        `fitted` and `models` are a prior's. With None, its models are taken as they are.
        """
        return None

    def releases(self) -> Releases:
        """What `train` releases under differential privacy, with shares that add up to 1."""
        raise MmsubError(
            f"The {self.kind} fusion cannot be trained with differential privacy. Use "
            "weighted_logits, or remove privacy.epsilon."
        )


def model_of(study: Study, modality: str) -> Model:
    return cast(Model, study.modalities[modality].model)


def fusion_of(study: Study) -> Fusion:
    return cast(Fusion, study.fusion)


def is_built_in(plugin: Plugin) -> bool:
    """A third party's subclass may fit other arrays, and mix patients, so it inherits no check."""
    return type(plugin).__module__.startswith("mmsub.")


def check_models(held_out: Mapping[str, ArrayBundle], terms: Terms) -> None:
    """Check the modality models that a question brings."""
    known = held_out.keys() <= terms.study.modalities.keys()
    terms.require(bool(held_out) and known, "these modalities")
    for name, bundle in held_out.items():
        terms.array(bundle, "log_prior", modest(terms.classes))
        if terms.holds(name):
            model_of(terms.study, name).check_held_out(bundle, name, terms)
        else:
            terms.vouch(bundle)


def compute_outputs(
    study: Study,
    fitted: Mapping[str, ArrayBundle],
    cohort: Cohort,
    *,
    folds: Integers | None = None,
) -> Outputs:
    """Run each model on the cohort. With `folds`, `fitted` holds the held-out models."""
    modalities = tuple(fitted)
    logits = np.zeros((len(cohort), len(modalities), len(study.classes)))
    representations = {}
    for column, (name, bundle) in enumerate(fitted.items()):
        if not len(cohort.inputs.get(name, ())):
            continue
        model, inputs, rows = model_of(study, name), cohort.inputs[name], cohort.rows[name]
        if folds is None:
            logits[rows, column] = model.logits(bundle, inputs, study)
        else:
            logits[rows, column] = model.held_out_logits(bundle, inputs, folds[rows], study)
            logits[rows, column] -= model.own_pull(bundle, inputs, cohort.labels[rows])
        if fusion_of(study).needs_representations:
            represented = model.represent(bundle, inputs, study)
            representations[name] = np.zeros((len(cohort), represented.shape[1]), np.float32)
            representations[name][rows] = represented
    log_priors = np.stack([bundle["log_prior"] for bundle in fitted.values()])
    device = next((inputs.device for inputs in cohort.inputs.values()), None)
    return Outputs(
        modalities, cohort.present(modalities), logits, log_priors, representations, device
    )


@dataclass(frozen=True)
class HeldOut:
    """A site's held-out patients who have a modality. `rows` are theirs in the site's cohort."""

    outputs: Outputs
    labels: Integers
    rows: Integers


def has_split(held_out: Mapping[str, ArrayBundle]) -> bool:
    return any(SPLIT in bundle.meta for bundle in held_out.values())


def held_out_at(site: Site, held_out: Mapping[str, ArrayBundle]) -> HeldOut:
    def compute() -> HeldOut:
        chosen = site.members("held_out" if has_split(held_out) else site.study.held_out_group)
        chosen = chosen & site.cohort.present(tuple(held_out)).any(axis=1)
        cohort = site.cohort.select(chosen)
        outputs = compute_outputs(site.study, held_out, cohort, folds=site.folds[chosen])
        return HeldOut(outputs, cohort.labels, np.flatnonzero(chosen))

    return site.cached(tuple((name, bundle.digest) for name, bundle in held_out.items()), compute)
