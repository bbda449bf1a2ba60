"""Which network a question is about, and what a site trains it on."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field

from mmsub.federation.question import Attached, Scope
from mmsub.federation.refusal import Code, Refusal
from mmsub.networks.network import Batcher, Network
from mmsub.outputs import held_out_at
from mmsub.parcel import Parcel
from mmsub.types import Integers

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study


@dataclass(frozen=True)
class Examples:
    """Some of a site's patients, as a network takes them."""

    network: Network
    setup: Parcel
    study: "Study"
    inputs: Any
    labels: Integers
    learning: bool

    @cached_property
    def batcher(self) -> Batcher:
        return self.network.batcher(self.setup, self.inputs, self.study, learning=self.learning)


class Task(BaseModel):
    """A modality's network, or with no `modality` the fusion's. Its settings come from the study.

    Attributes:
        setup: The network's statistics, with the study-wide `class_counts` and the `log_prior`.
        patients: How many train it. For a fusion, `patients_with` says so for each modality.
        held_out: For a fusion, the modality models.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    modality: str | None
    candidate: int = Field(default=0, ge=0)
    setup: Attached
    patients: int | None
    patients_with: dict[str, int] = Field(default_factory=dict)
    held_out: dict[str, Attached] = Field(default_factory=dict)

    def scopes(self) -> list[Scope]:
        if self.modality is not None:
            return [Scope((self.modality,), self.patients)]
        # A fusion has weights that only the patients with one modality move.
        parts = (Scope((name,), self.patients_with[name]) for name in self.held_out)
        return [Scope((), self.patients), *parts]

    @property
    def key(self) -> tuple[Any, ...]:
        models = tuple((name, parcel.digest) for name, parcel in self.held_out.items())
        return ("network", self.modality, self.candidate, self.setup.digest, models)

    def network(self, study: "Study") -> Network:
        section = study.fusion if self.modality is None else study.modalities[self.modality].model
        if not isinstance(section, Network) or self.candidate >= len(section.choices()):
            raise Refusal(Code.BEYOND_STUDY, "The study has no such network.")
        return section.variant(self.candidate)

    def examples(self, site: "Site") -> dict[str, Examples]:
        """By group. A fusion's `training` patients are those that the models held out."""
        return site.cached(self.key, lambda: self._examples(site))

    def _examples(self, site: "Site") -> dict[str, Examples]:
        groups: dict[str, tuple[Any, Integers]] = {}
        if self.modality is None:
            held_out = held_out_at(site, self.held_out)
            groups["training"] = (held_out.outputs, held_out.labels)
        else:
            inputs, labels = site.inputs(self.modality), site.labels_of(self.modality)
            for group in ("all", "training", "held_out"):
                (rows,) = site.members(group)[site.cohort.rows[self.modality]].nonzero()
                groups[group] = (inputs.take(rows), labels[rows])
        network = self.network(site.study)
        return {
            group: Examples(network, self.setup, site.study, *data, learning=group == "training")
            for group, data in groups.items()
        }
