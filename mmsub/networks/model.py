"""The base of every modality model that is a network."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.data.cohort import HELD_OUT_FOLD
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Kinds, Steps
from mmsub.federation.terms import Terms
from mmsub.inputs import Inputs
from mmsub.learning.base import Model, Trained
from mmsub.learning.training import Training
from mmsub.networks.dpsgd import PatientGradients, StartingWeights, dp_sgd, refuse_too_large
from mmsub.networks.fedavg import Fit, fedavg, most_round_trips
from mmsub.networks.network import Examples, Network, class_statistics
from mmsub.networks.questions import AVERAGING_QUESTIONS, Task
from mmsub.privacy.accounting import Release, Releases
from mmsub.study import Study

_MOST_SETUP_ROUNDS = 8
# Half of what one chunk holds, which leaves room for all that `hidden_weights` does not count.
_MOST_PRIVATE_WEIGHTS = 4_000_000


class NetworkModel(Network, Model):
    """A subclass gives `set_up`, `build` and `batcher`."""

    extras: ClassVar[tuple[str, ...]] = ("networks",)

    @abstractmethod
    def set_up(self, modality: str, training: Training) -> Steps[ArrayBundle]:
        """Ask for the study-wide statistics that the network needs, in up to 8 round trips.

        They become `setup`, whose `meta` also gets the `modality`. Under differential privacy
        (`training.noise`) only releases that `releases` has planned can be asked.
        """

    def train(self, modality: str, training: Training) -> Steps[Trained]:
        held_out = self._held_out_patients(modality, training)
        best: Fit | None = None
        tried = []
        # One after another, so that only two sets of weights are kept at a time.
        for number, choice in enumerate(self.choices()):
            fit = yield from self.variant(number)._fit(modality, training, number, held_out)
            tried.append({"settings": choice, "held_out_loss": fit.held_out_loss})
            if best is None or fit.held_out_loss < best.held_out_loss:
                best = fit
        assert best is not None
        if self.candidates:
            chosen = self.choices()[best.bundle.meta["candidate"]]
            best.summary.update(candidates=tried, chosen=chosen)
        return Trained(best.bundle, best.bundle, best.summary)

    def _fit(
        self, modality: str, training: Training, candidate: int, held_out: int | None
    ) -> Steps[Fit]:
        statistics = yield from self.set_up(modality, training)
        counts = training.inventory.modality_classes[modality]
        setup = ArrayBundle(
            {**statistics.arrays, **class_statistics(counts)},
            {**statistics.meta, "modality": modality},
        )
        patients = _training_patients(modality, training)
        task = Task(modality=modality, candidate=candidate, setup=setup, patients=patients)
        if not training.noise:
            return (yield from fedavg(task, self, held_out=held_out))
        if self.imbalance in ("oversample", "stratified"):
            log.info(
                "Under differential privacy, %s weighs its classes and repeats nobody.", modality
            )
        return (yield from dp_sgd(task, self, training.noise[f"modalities.{modality}.gradients"]))

    def _held_out_patients(self, modality: str, training: Training) -> int | None:
        floor = training.study.privacy.min_patients
        if _training_patients(modality, training) < floor:
            raise MmsubError(
                f"Fewer than {floor} patients with {modality} are left to train its network. Add "
                "patients, or use the linear model."
            )
        if training.noise or not (self.patience or self.candidates):
            return None
        held_out = int(training.inventory.modality_folds[modality][HELD_OUT_FOLD])
        if held_out < floor:
            raise MmsubError(
                f"Fewer than {floor} patients with {modality} are held out, too few to stop early "
                "or choose among candidates. Lower inner_folds, or give its model "
                "'patience: null' and no candidates."
            )
        return held_out

    def logits(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> Floats:
        from mmsub.networks.torch.local import run_network

        return run_network(self.examples(fitted, inputs, study), fitted["weights"])

    def held_out_logits(
        self, held_out: ArrayBundle, inputs: Inputs, folds: Integers, study: Study
    ) -> Floats:
        if study.privacy.epsilon is None:
            return self.logits(held_out, inputs, study)
        from mmsub.networks.torch.local import run_network

        examples = self.examples(held_out, inputs, study)
        return run_network(examples, held_out["weights"], alone=True)

    def represent(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> Floats:
        from mmsub.networks.torch.local import run_network

        return run_network(self.examples(fitted, inputs, study), fitted["weights"], "represent")

    def examples(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> Examples:
        """`inputs` as the fitted network takes them, with the settings that were chosen."""
        network = self.variant(fitted.meta["candidate"])
        return Examples(network, fitted, study, inputs, np.empty(0, np.intp), learning=False)

    def scores_by_patient(
        self, fitted: ArrayBundle, inputs: Inputs, study: Study, sizes: list[int]
    ) -> list[Floats]:
        """The module's `patch_scores`, split among patients who have `sizes` patches or nodes."""
        from mmsub.networks.torch.local import run_network

        if not sizes:
            return []
        examples = self.examples(fitted, inputs, study)
        scores = run_network(examples, fitted["weights"], "patch_scores")
        return np.split(scores, np.cumsum(sizes)[:-1])

    def questions(self) -> Kinds:
        return (*super().questions(), *AVERAGING_QUESTIONS, StartingWeights, PatientGradients)

    def check_held_out(self, held_out: ArrayBundle, modality: str, terms: Terms) -> None:
        arrays, meta = dict(held_out.arrays), dict(held_out.meta)
        del arrays["weights"]
        candidate = meta.pop("candidate")
        setup = ArrayBundle(arrays, meta)
        task = Task(modality=modality, candidate=candidate, setup=setup, patients=None)
        if task.check(Terms(terms.agreement, terms.site)) and terms.private:
            terms.array(held_out, "weights", task.private_weights(terms))
            terms.vouch(held_out)

    def most_rounds(self) -> int:
        variants = map(self.variant, range(len(self.choices())))
        return sum(
            _MOST_SETUP_ROUNDS + max(most_round_trips(v), v.private_steps + 2) for v in variants
        )

    def hidden_weights(self, modality: str, study: Study, width: int) -> int:
        """The weights of its hidden layers, without biases, as far as they are known unbuilt."""
        return 0

    def check_private_size(self, modality: str, study: Study, width: int) -> None:
        weights = self.hidden_weights(modality, study, width)
        refuse_too_large(modality, weights, limit=_MOST_PRIVATE_WEIGHTS)

    def releases(self) -> Releases:
        if self.candidates:
            raise MmsubError(
                f"Choosing among the {self.kind} model's candidates would release held-out losses "
                "that differential privacy does not cover. Keep one value of each."
            )
        if len(self.stages()) > 1:
            raise MmsubError(
                f"Under differential privacy, the {self.kind} model cannot be trained in stages. "
                "Choose another train_on, or remove privacy.epsilon."
            )
        return {"gradients": Release("training", 1, self.private_steps, self.private_rate)}


def _training_patients(modality: str, training: Training) -> int:
    return int(np.delete(training.inventory.modality_folds[modality], HELD_OUT_FOLD).sum())
