"""What a hospital approves: a study, and the list of sites that train it."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Annotated

from pydantic import Field

from mmsub.settings import Settings
from mmsub.study import Study
from mmsub.study.schema import MAX_MODALITIES, ModalityName

MAX_SITES = 1000
SURVEY, TRAIN, VALIDATE = "survey", "train", "validate"
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class SiteCard(Settings):
    """What a site tells the coordinator and the other sites. All of it is public.

    Attributes:
        mask_key: Its X25519 public key, in hex.
        node_key: Its public key for Flower's node authentication. A simulated site has none.
        min_sites: The fewest sites that a total must cover for this site to contribute.
        min_patients: The same for patients, also of any one class.
        may_be_left_behind: Whether the others may go on without it after it has contributed.
        shares_own_metrics: Whether it lets its own figures be seen apart from the others'.
    """

    modalities: tuple[str, ...]
    mask_key: str = Field(pattern=r"^[0-9a-f]{64}$")
    node_key: str = ""
    min_sites: int = Field(ge=1)
    min_patients: int = Field(default=1, ge=1)
    may_be_left_behind: bool = False
    shares_own_metrics: bool = False

    def holds(self, modalities: Iterable[str]) -> bool:
        return all(name in self.modalities for name in modalities)


class Agreement(Settings):
    """One job on one study.

    Attributes:
        nonce: Tells it from other runs of the same study by the same sites.
        job: A module of `mmsub.jobs`.
        reused: The digest of each modality's finished model that the job takes as it is.
        prior: The digest of the public model that a training starts from.
        model: The digest of the whole model that a validation scores.
    """

    study: Study
    sites: dict[str, SiteCard] = Field(min_length=1, max_length=MAX_SITES)
    nonce: str
    job: str = Field(default=TRAIN, pattern=r"^[a-z]{1,20}$", exclude_if=lambda job: job == TRAIN)
    reused: dict[ModalityName, Digest] = Field(
        default_factory=dict, max_length=MAX_MODALITIES, exclude_if=lambda reused: not reused
    )
    prior: Digest | None = Field(default=None, exclude_if=lambda prior: prior is None)
    model: Digest | None = Field(default=None, exclude_if=lambda model: model is None)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    @property
    def members_fingerprint(self) -> str:
        """Of the sites' names and keys alone, so it is the same from one job to the next."""
        members = sorted((name, card.mask_key, card.node_key) for name, card in self.sites.items())
        return hashlib.sha256(json.dumps(members).encode()).hexdigest()

    @property
    def gives_model(self) -> bool:
        return self.job == TRAIN

    @property
    def uses_models(self) -> bool:
        return self.job != SURVEY


class Roster:
    """The sites of an agreement that take part in a run.

    Args:
        left: For each site that was lost in mid-run, the round from which the others went on.
        extra_noise: The factor on the planned noise, which pays for the rounds asked again.
    """

    def __init__(
        self,
        agreement: Agreement,
        names: Collection[str] | None = None,
        *,
        left: Mapping[str, int] | None = None,
        extra_noise: float = 1,
    ) -> None:
        self.left = dict(left or {})
        self.extra_noise = extra_noise
        self.cards = {
            name: agreement.sites[name]
            for name in sorted(agreement.sites if names is None else names)
        }
        self._holders: dict[frozenset[str], tuple[str, ...]] = {}

    def holders(self, modalities: tuple[str, ...]) -> tuple[str, ...]:
        """The sites that hold every one of `modalities`."""
        key = frozenset(modalities)
        if key in self._holders:
            return self._holders[key]
        found = tuple(name for name, card in self.cards.items() if card.holds(key))
        # A message may name any modalities, so the cache must not grow with what it is asked.
        if found and len(self._holders) < 2**MAX_MODALITIES:
            self._holders[key] = found
        return found

    def objectors(self, modalities: tuple[str, ...]) -> list[str]:
        """The holders of `modalities` for whom a total over the holders covers too few sites."""
        holders = self.holders(modalities)
        return [name for name in holders if self.cards[name].min_sites > len(holders)]
