"""Reading a round, and what the gate checks before it computes. Nothing in a round is trusted."""

import json
from collections.abc import Mapping, Sequence

from mmsub._version import __version__
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import PatientSum, Question
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import MAX_HEADER_BYTES, Frames, Header, unpack_bundles
from mmsub.privacy.policy import Policy
from mmsub.study import Study
from mmsub_client.gate.ledger import Ledger, Run

_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, StopIteration, RecursionError)
MAX_ANSWER_WORDS = 1 << 28
# Noise near the step of the fixed point would be rounded away.
_LEAST_DEVIATION = 1e-3


def read_header(frames: Frames) -> Header:
    if not frames or len(frames[0]) > MAX_HEADER_BYTES:
        raise Refusal(Code.MALFORMED)
    try:
        values = json.loads(frames[0])
        # First, because another version's header may have other fields.
        if values["version"] != __version__:
            raise Refusal(Code.VERSION)
        return Header.model_validate(values)
    except _UNREADABLE as error:
        raise Refusal(Code.MALFORMED, f"A round could not be read: {error}") from None


class Inbox:
    """Keeps the bundles of the latest round, which the next may refer to without sending."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._held: Mapping[str, ArrayBundle] = {}

    def open(
        self, header: Header, frames: Frames, roster: Roster
    ) -> list[tuple[Question, Sequence[str]]]:
        """The questions that this site answers, each with all the sites that do."""
        used: dict[str, ArrayBundle] = {}

        def find(digest: str) -> ArrayBundle:
            if digest not in available:
                raise Refusal(Code.MISSING_BUNDLE)
            return used.setdefault(digest, available[digest])

        questions = []
        try:
            available = {**unpack_bundles(frames), **self._held}
            for asked in header.questions:
                sites = asked.participants(roster)
                if self._site in sites:
                    question = Question.kinds[asked.kind].model_validate(asked.fields, context=find)
                    if [scope.modalities for scope in question.scopes()] != asked.covers:
                        raise ValueError("a question does not cover what its envelope says")
                    questions.append((question, sites))
        except _UNREADABLE as error:
            raise Refusal(Code.MALFORMED, f"A question could not be read: {error!r}") from None
        self._held = used
        return questions


def check_sites(sites: Sequence[str], site: str, agreement: Agreement, before: Run | None) -> None:
    """Totals over two sets of sites can be subtracted, which shows the sites that differ."""
    if site not in sites or list(sites) != sorted(agreement.sites.keys() & set(sites)):
        raise Refusal(Code.SITES)
    if before is None:
        return
    if not set(sites) <= set(before.sites):
        raise Refusal(Code.SITES, "A site cannot join a run that has begun.")
    for name in sorted(set(before.sites) - set(sites)):
        if not agreement.sites[name].may_be_left_behind:
            raise Refusal(Code.SITES, f"{name} has not consented to being left behind.")


def check_budget(study: Study, policy: Policy, ledger: Ledger, run: Run | None = None) -> None:
    """The whole study must fit, so that no budget is spent on a run that cannot finish."""
    epsilon = study.privacy.epsilon
    spent = sum(other.epsilon or 0 for other in ledger.runs if other is not run)
    if epsilon is not None and spent + epsilon > policy.epsilon_budget:
        raise Refusal(
            Code.BUDGET,
            f"The study needs epsilon {epsilon:g}, and {spent:.3g} of this site's "
            f"{policy.epsilon_budget:g} is spent. Ask for a lower privacy.epsilon, or raise "
            "epsilon_budget in the policy and restart the node if it is running.",
        )


def check_question(
    question: Question, site: str, study: Study, roster: Roster, policy: Policy
) -> None:
    if question.size(study) > MAX_ANSWER_WORDS:
        raise Refusal(Code.BEYOND_STUDY, f"An answer is over {MAX_ANSWER_WORDS:,} numbers.")
    if not question.reads_patients:
        return
    if study.privacy.epsilon is not None and not _deviation(question) >= _LEAST_DEVIATION:
        raise Refusal(Code.NEEDS_PRIVACY)

    shown = set(question.singles_out())
    if site in shown and not policy.share_own_metrics:
        raise Refusal(Code.POLICY, "The policy does not share this site's own metrics.")
    for scope in question.scopes():
        if not roster.cards[site].holds(scope.modalities):
            continue
        # The sites that are shown apart can be subtracted from the rest.
        cover = len(set(roster.holders(scope.modalities)) - (set() if site in shown else shown))
        if cover < policy.min_sites:
            raise Refusal(Code.FLOORS, f"A total would cover {cover} sites: under min_sites.")
        if scope.patients is not None and scope.patients < policy.min_patients:
            raise Refusal(
                Code.FLOORS, f"A total would cover {scope.patients} patients: under min_patients."
            )


def _deviation(question: Question) -> float:
    if isinstance(question, PatientSum) and question.noise:
        return question.noise.multiplier * question.sensitivity()
    return 0
