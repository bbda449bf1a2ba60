"""An agreement in plain words, for the person who approves it at a hospital."""

import hashlib
import textwrap
from collections.abc import Sequence

from mmsub.federation.agreement import Agreement, Roster, SiteCard
from mmsub.jobs.base import Plan


def describe(
    agreement: Agreement, site: str, outlook: Sequence[str] = (), machine: Sequence[str] = ()
) -> str:
    """What leaves `site` under the agreement, what protects it, and who else takes part.

    `outlook` is what the site expects from its own patients and ledger, and `machine` where it
    would compute.
    """
    plan = Plan(agreement)
    sections = {
        "The study": [plan.job.purpose(agreement.study), *_reuse(agreement), *_prior(agreement)],
        "The sites": [_site(name, card, name == site) for name, card in agreement.sites.items()],
        "The data that it uses here": [*_data(agreement, site), *machine],
        "What leaves this site": _releases(plan, site),
        "What protects it": _protection(agreement, site),
        **({"What to expect": list(outlook)} if outlook else {}),
    }
    lines = []
    for heading, points in sections.items():
        lines += [heading, *map(_bullet, points), ""]
    return "\n".join([*lines, f"Fingerprint: {agreement.fingerprint}"])


def describe_members(agreement: Agreement, site: str) -> str:
    """What the hospitals compare with each other, once for each set of members."""
    sites = (_site(name, card, name == site) for name, card in agreement.sites.items())
    fingerprint = f"Members' fingerprint: {agreement.members_fingerprint}"
    return "\n".join(["The members", *map(_bullet, sites), "", fingerprint])


def key_digest(card: SiteCard) -> str:
    """Short enough for two hospitals to compare by telephone."""
    return hashlib.sha256(f"{card.mask_key} {card.node_key}".encode()).hexdigest()[:24]


def printable(text: str) -> str:
    """Another party wrote some of it, and a control character could redraw the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _bullet(text: str) -> str:
    return textwrap.fill(printable(text), 96, initial_indent="  - ", subsequent_indent="    ")


def _reuse(agreement: Agreement) -> list[str]:
    if agreement.model:
        return [
            f"The model (digest {agreement.model[:24]}) comes as numbers, whose sizes this site "
            "checks against the study. What its own training revealed comes on top of this run."
        ]
    return [
        f"It takes a finished {name} model as it is (digest {digest[:24]}). What that model's own "
        "training revealed comes on top of what this run does."
        for name, digest in agreement.reused.items()
    ]


def _prior(agreement: Agreement) -> list[str]:
    start = (
        f"It starts from a model that is said to be public (digest {agreement.prior!s:.24})."
        " This site cannot check what that model was trained on, and no epsilon here covers it."
    )
    return [start] if agreement.prior else []


def _site(name: str, card: SiteCard, own: bool) -> str:
    held = ", ".join(card.modalities)
    return f"{name}{' (this site)' if own else ''}: holds {held}; keys {key_digest(card)}."


def _data(agreement: Agreement, site: str) -> list[str]:
    roster, points = Roster(agreement), ["Each patient's class."]
    for name, modality in agreement.study.modalities.items():
        if name in agreement.sites[site].modalities:
            columns = modality.columns_read()
            read = "any column of its table" if columns is None else ", ".join(columns)
            kind = "" if modality.kind == name else f" ({modality.kind})"
            points.append(
                f"{name}{kind}, held at {len(roster.holders((name,)))} of the sites. "
                f"Model: {modality.model.kind}.{f' Columns read: {read}.' if read else ''}"
            )
            if pretrained := getattr(modality.model, "pretrained", None):
                points.append(
                    f"The encoder {pretrained}, which this site downloads from the Hugging Face "
                    "Hub as you approve, unless its data file names a copy."
                )
    return points


def _releases(plan: Plan, site: str) -> list[str]:
    study, card = plan.agreement.study, plan.agreement.sites[site]
    sums = (
        "Exact sums over its patients, such as counts, sums and products of features, model "
        "updates, and tallies of right and wrong predictions"
    )
    floor = ""
    if study.privacy.epsilon is not None:
        steps = sum(release.steps for release in plan.releases.values())
        sums = f"At most {steps} noisy sums over its patients"
        floor = " The coordinator cannot lower the noise."
    points = [
        f"{sums}, in at most {plan.most_rounds} rounds.{floor}",
        "The number of its features and a hash of their settings. For a network also its size and "
        "starting weights, and the settings and tokenizer of any pretrained encoder.",
        "No patient's ID or file name. An error leaves as a code and a fixed text.",
    ]
    if card.shares_own_metrics and study.privacy.epsilon is None:
        points.append("The coordinator may see the model's accuracy at this site on its own.")
    if study.privacy.epsilon is not None:
        points.append(
            "For each site that is lost or absent, one round and each kind of sum may come once "
            "more, with more noise and within the same epsilon. The coordinator can then subtract "
            "two totals, and see the lost site's own sums under the noise of both. That site may "
            "be this one."
        )
        others = (name for name in plan.agreement.sites if name != site)
        if willing := [name for name in others if plan.agreement.sites[name].may_be_left_behind]:
            points.append(
                f"The coordinator may start over without {' or '.join(willing)}. Each new start is "
                "a run of its own: it takes the epsilon again, from the patients who have it left."
            )
    elif card.may_be_left_behind:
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
            f"Masks: the coordinator sees patients' data only in totals over {fewest} or more "
            "sites. Sites that side with the coordinator can take their own sums out of a total, "
            "and two totals can be subtracted if the run goes on without a site."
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
            "Differential privacy: whatever the coordinator asks, and even if it colludes with "
            f"{privacy.colluding_sites} of the other sites, noise holds what this run's answers "
            f"reveal about any one patient to epsilon {privacy.epsilon:g} and delta "
            f"{privacy.delta:g}. Up to that epsilon is taken from each patient's budget for good."
        )
        limits = (
            "The noise does not hide how long this site takes to answer, that its data changed in "
            "mid-run, that its files fail their checks, or that none of its patients has budget "
            "left. A patient whom two sites hold is revealed by both."
        )
        return [masks, noise, limits]
    floor = (
        "If the coordinator follows the protocol, no total of features covers fewer than "
        f"{privacy.min_patients} patients. Counts are exact, even small ones."
    )
    return [masks, floor, noise]
