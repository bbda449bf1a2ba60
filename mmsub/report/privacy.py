"""What a training spent, and what a deployment of it would need, in words."""

import math
from collections.abc import Mapping
from typing import Any

from mmsub.federation.agreement import Agreement, Roster
from mmsub.privacy.policy import Policy
from mmsub.readers.spelling import some
from mmsub.study import Study


def privacy_statement(record: Mapping[str, Any]) -> list[str]:
    """From the content of `run.json`."""
    privacy, runs = record["privacy"], record["runs"]
    masks = (
        "Masks hid each site's sums from the coordinator, which saw only totals."
        if privacy["masks"]
        else "Masks were off, so the coordinator saw each site's own sums."
    )
    if privacy["epsilon"] is None:
        return [
            "There was no differential privacy. The model and the totals are exact, and nothing "
            "bounds what they reveal about one patient.",
            masks,
        ]
    epsilon, delta = privacy["epsilon"], privacy["delta"]
    statements = [
        f"This training spent at most ε = {epsilon:g}, δ = {delta:g} for each patient. That "
        "covers its counts, models, calibration and figures."
    ]
    if runs > 1:
        statements.append(
            f"It reuses models of earlier private training, so the model reflects {runs} runs "
            f"together: at most ε = {runs * epsilon:g}, δ = {runs * delta:g}."
        )
    return [*statements, masks]


def epsilon_in_words(record: Mapping[str, Any]) -> str:
    """What the guarantee means, for a reader who has not met it."""
    privacy = record["privacy"]
    epsilon, delta = (record["runs"] * privacy[key] for key in ("epsilon", "delta"))
    return (
        f"Differential privacy was on, with ε = {epsilon:g}: noise limits what the model and the "
        f"totals can reveal about any one patient. Except with a chance of {delta:g}, no result is "
        f"over {math.exp(min(epsilon, 700)):,.{0 if epsilon > 2 else 2}f} times likelier with a "
        "patient's record than without it. A smaller ε is stronger."
    )


def deployment_needs(study: Study, roster: Roster) -> list[str]:
    """What sites with the default policy would object to. A simulation assumes their consent."""
    policy = Policy()
    cards = {
        name: policy.card(card.modalities, mask_key=card.mask_key)
        for name, card in roster.cards.items()
    }
    agreement = Agreement(study=study, sites=cards, nonce="")
    # Sites that hold the same modalities object to the same things.
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, card in cards.items():
        alike.setdefault(card.modalities, []).append(name)
    objectors: dict[str, list[str]] = {}
    for names in alike.values():
        for objection in policy.objections(agreement, names[0]):
            objectors.setdefault(objection, []).extend(names)
    needs = [
        f"{'Every site' if len(names) == len(cards) else some(sorted(names), 3)}: {objection}"
        for objection, names in objectors.items()
    ]
    if (study.privacy.epsilon or 0) > policy.epsilon_budget:
        needs.append(
            f"Every site: Write 'epsilon_budget: {study.privacy.epsilon:g}' in the policy."
        )
    return [
        *needs,
        f"Without noise, each class needs {policy.min_patients} patients with each modality, or a "
        "lower min_patients in the policies.",
        f"A combination that fewer than {policy.min_sites} sites hold would get no figures of its "
        "own. A site's own figures need 'share_own_metrics: true' in its policy.",
    ]
