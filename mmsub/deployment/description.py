"""An agreement in plain words, for the person who approves it at a hospital."""

import hashlib
import textwrap

from mmsub.federation.agreement import Agreement, Roster, SiteCard
from mmsub.jobs.train.plan import most_rounds


def describe(agreement: Agreement, site: str) -> str:
    """What leaves `site` under the agreement, what protects it, and who else takes part."""
    study = agreement.study
    sections = {
        "The study": [f"{study.name} trains a model to tell {', '.join(study.classes)} apart."],
        "The sites": [_site(name, card, name == site) for name, card in agreement.sites.items()],
        "The data that it uses here": _data(agreement, site),
        "What leaves this site": _releases(agreement, site),
        "What protects it": _protection(agreement, site),
    }
    lines = []
    for heading, points in sections.items():
        lines += [heading, *map(_bullet, points), ""]
    return "\n".join([*lines, f"Fingerprint: {agreement.fingerprint}"])


def key_digest(card: SiteCard) -> str:
    """Short enough for two hospitals to compare by telephone."""
    return hashlib.sha256(f"{card.mask_key} {card.node_key}".encode()).hexdigest()[:24]


def _bullet(text: str) -> str:
    # The coordinator wrote some of this, and a control character could redraw the terminal.
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return textwrap.fill(shown, 96, initial_indent="  - ", subsequent_indent="    ")


def _site(name: str, card: SiteCard, own: bool) -> str:
    held = ", ".join(card.modalities)
    return f"{name}{' (this site)' if own else ''}: holds {held}; keys {key_digest(card)}."


def _data(agreement: Agreement, site: str) -> list[str]:
    roster, points = Roster(agreement), ["Each patient's class."]
    for name, modality in agreement.study.modalities.items():
        if name in agreement.sites[site].modalities:
            columns = modality.columns_read()
            read = "any column of its table" if columns is None else ", ".join(columns)
            points.append(
                f"{name}, of the kind {modality.kind}{f' (reads {read})' if read else ''}, for a "
                f"model of the kind {modality.model.kind}. "
                f"Sites that hold it: {len(roster.holders((name,)))}."
            )
    return points


def _releases(agreement: Agreement, site: str) -> list[str]:
    card = agreement.sites[site]
    points = [
        f"Sums over its patients, in at most {most_rounds(agreement.study)} rounds: counts, sums "
        "and products of features, model updates, and tallies of right and wrong predictions.",
        "No patient's ID, row or file name. An error leaves as a code and a fixed text.",
        "The coordinator and every site get the trained model.",
    ]
    if card.shares_own_metrics:
        points.append("The coordinator may see the model's accuracy at this site on its own.")
    if card.may_be_left_behind:
        points.append(
            "The others may go on without this site. The coordinator can then subtract two totals, "
            "and see this site's own sums."
        )
    return points


def _protection(agreement: Agreement, site: str) -> list[str]:
    privacy, fewest = agreement.study.privacy, agreement.sites[site].min_sites
    masks = "NO MASKS: the coordinator sees this site's own sums."
    if privacy.masks:
        masks = (
            f"Masks: the coordinator sees only totals over {fewest} or more sites. Sites that side "
            "with the coordinator can take their own sums out of a total."
        )
    if privacy.masks and fewest < 3:
        masks += (
            " This site consents to so few that its own sums can show: to the coordinator in a "
            "total over one site, and to the other site in a total over two."
        )
    noise = (
        "NO DIFFERENTIAL PRIVACY. To approve is to trust the coordinator: one that crafts its "
        "questions can recover a patient's record, and this site cannot tell that it does."
    )
    if privacy.epsilon is not None:
        noise = (
            f"Differential privacy: noise holds all that this training reveals about any one "
            f"patient to epsilon {privacy.epsilon:g} and delta {privacy.delta:g}, whatever the "
            f"coordinator asks, and with up to {privacy.colluding_sites} of the other sites on its "
            "side. That epsilon is taken from this site's budget for good."
        )
    floor = f"No total that the study asks for covers fewer than {privacy.min_patients} patients."
    return [masks, noise] if privacy.epsilon is not None else [masks, floor, noise]
