"""A site's own rules. The gate enforces them, whatever a study asks for."""

from collections.abc import Collection
from pathlib import Path

from pydantic import Field

from mmsub.federation.agreement import Agreement, Roster, SiteCard
from mmsub.readers.spelling import outside
from mmsub.settings import Settings, parse_settings, read_yaml
from mmsub.study import Study


class Policy(Settings):
    """The policy file. `configs/policy.example.yaml` explains each key."""

    modalities: tuple[str, ...] | None = None
    fields: tuple[str, ...] | None = None
    min_sites: int = Field(default=3, ge=1)
    min_patients: int = Field(default=10, ge=1)
    share_own_metrics: bool = False
    may_be_left_behind: bool = False
    trust_coordinator: bool = False
    epsilon_budget: float = Field(default=8, gt=0)
    max_delta: float = Field(default=1e-5, gt=0, lt=1)
    colluding_sites: int = Field(default=1, ge=0)
    add_whole_noise: bool = False

    def card(self, modalities: Collection[str], *, mask_key: str, node_key: str = "") -> SiteCard:
        return SiteCard(
            modalities=tuple(modalities),
            mask_key=mask_key,
            node_key=node_key,
            min_sites=self.min_sites,
            min_patients=self.min_patients,
            may_be_left_behind=self.may_be_left_behind,
            shares_own_metrics=self.share_own_metrics,
        )

    def objections(self, agreement: Agreement, site: str) -> list[str]:
        """Every rule that the agreement breaks at `site`, with the consent that would allow it."""
        card = agreement.sites[site]
        found = self._objections_to_privacy(agreement.study)
        found += self._objections_to_data(agreement.study, card.modalities)
        if card != self.card(card.modalities, mask_key=card.mask_key, node_key=card.node_key):
            found.append(
                "The list of sites gives this site other floors or consents than its policy has. "
                "Send the coordinator a new card."
            )
        roster = Roster(agreement)
        for name in card.modalities:
            holders = len(roster.holders((name,)))
            if name in agreement.study.modalities and holders < self.min_sites:
                found.append(
                    f"Only {holders} of the sites hold {name}, so its totals say much about each. "
                    f"To consent, write 'min_sites: {holders}' in the policy."
                )
        return found

    def _objections_to_privacy(self, study: Study) -> list[str]:
        privacy = study.privacy
        private = privacy.epsilon is not None
        rules = [
            (
                not private and not self.trust_coordinator,
                "The study has no differential privacy, so a coordinator that crafts its questions "
                "can recover a patient's record. Ask for privacy.epsilon, or write "
                "'trust_coordinator: true' in the policy.",
            ),
            (
                not privacy.masks and self.min_sites > 1,
                "The study turns masks off, so the coordinator sees this site's own sums. Ask for "
                "privacy.masks, or write 'min_sites: 1' in the policy.",
            ),
            (
                private and privacy.delta > self.max_delta,
                f"The study's privacy.delta is above the policy's max_delta of {self.max_delta:g}.",
            ),
            (
                privacy.min_patients < self.min_patients,
                f"The study's privacy.min_patients is below the policy's {self.min_patients}.",
            ),
            (
                privacy.colluding_sites < self.colluding_sites,
                f"privacy.colluding_sites is below the policy's {self.colluding_sites}.",
            ),
        ]
        return [objection for broken, objection in rules if broken]

    def _objections_to_data(self, study: Study, held: Collection[str]) -> list[str]:
        found = []
        for name, modality in study.modalities.items():
            if name not in held:
                continue
            if self.modalities is not None and name not in self.modalities:
                found.append(f"The policy's modalities do not include {name}.")
            if self.fields is None:
                continue
            columns = modality.columns_read()
            if columns is None:
                found.append(f"{name} reads any column, and the policy allows only its fields.")
            elif others := outside(columns, self.fields):
                found.append(f"The policy's fields lack what {name} reads: {', '.join(others)}.")
        return found


def load_policy(path: Path) -> Policy:
    return parse_settings(Policy, read_yaml(path), origin=path)
