"""Reading a round, and what the gate checks before it computes. Nothing in a round is trusted.

No check here can see a patient, so no patient decides whether a site answers.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from mmsub._version import PROTOCOL
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.fixed_point import LARGEST_TOTAL, word_count
from mmsub.federation.question import Noise, PatientSum, Question, References
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.federation.wire import MAX_HEADER_BYTES, Asked, Frames, Header, unpack_bundles
from mmsub.jobs.base import Plan
from mmsub.privacy.accounting import epsilon_spent
from mmsub.privacy.mechanism import FARTHEST_DRAW
from mmsub.privacy.policy import Policy
from mmsub.study import Study
from mmsub_client.gate.ledger import Run

_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError)
MAX_REPLY_WORDS = 1 << 28
# For all the answers of a round whose kinds have no `check` to tie their size to the study.
MAX_UNCHECKED_WORDS = 1 << 23
# How often a round may ask one checked kind for each modality, and for the fusion.
_MOST_OF_A_KIND = 2
# Noise near the step of the fixed point would be rounded away.
_LEAST_DEVIATION = 1e-3


class Admitted(NamedTuple):
    """A question within the plan, and all the sites that answer it.

    Attributes:
        batched: Whether its rows may be computed with other patients in reach.
    """

    question: Question
    sites: Sequence[str]
    batched: bool


def read_header(frames: Frames) -> Header:
    if not frames or len(frames[0]) > MAX_HEADER_BYTES:
        raise Refusal(Code.MALFORMED)
    try:
        values = json.loads(bytes(frames[0]))
        # First, because another version's header may have other fields.
        theirs = values["version"] if type(values["version"]) is int else 1
        if code := Code.for_protocols(site=PROTOCOL, coordinator=theirs):
            raise Refusal(code)
        return Header.model_validate(values)
    except _UNREADABLE as error:
        raise Refusal(Code.MALFORMED, f"A round could not be read: {error}") from None


class Inbox:
    """Keeps the bundles of the latest round, which the next may refer to without sending."""

    def __init__(self, site: Site, policy: Policy) -> None:
        self._site = site
        self._policy = policy
        self._held: Mapping[str, ArrayBundle] = {}

    def open(self, header: Header, frames: Frames, plan: Plan, run: Run) -> list[Admitted]:
        """The questions that this site answers, if all of them are within the plan."""
        admitted, used = [], set[str]()
        _check_holders(self._site.name, plan, self._policy)
        try:
            available = {**unpack_bundles(frames), **self._held}
            for asked in header.questions:
                if self._site.name in (sites := asked.participants(plan.roster)):
                    noise = partial(_noise_of, plan=plan, run=run, extra=header.extra_noise)
                    references = References(available, noise)
                    admitted.append(self._admit(asked, sites, references, plan))
                    used.update(references.used)
            _check_sizes([one.question for one in admitted], self._site.study)
        except _UNREADABLE as error:
            raise Refusal(Code.MALFORMED, f"A question could not be read: {error!r}") from None
        finally:
            # What the checks worked out must not pile up over rounds that are refused.
            self._site.without_patients.end_round()
        if sum(available[digest].size for digest in used) > plan.most_bytes:
            raise Refusal(Code.BEYOND_STUDY, "The round brings more arrays than the study needs.")
        self._held = {digest: available[digest] for digest in used}
        return admitted

    def _admit(
        self, asked: Asked, sites: Sequence[str], references: References, plan: Plan
    ) -> Admitted:
        terms = Terms(plan.agreement, self._site)
        terms.require(asked.kind in plan.kinds, f"the question {asked.kind[:80]!r}")
        question = plan.kinds[asked.kind].model_validate(asked.fields, context=references)
        if [scope.modalities for scope in question.scopes()] != asked.covers:
            raise ValueError("a question does not cover what its envelope says")
        if question.reads_patients:
            if terms.private:
                _check_noise(question, len(sites))
            _check_floors(question, self._site.name, plan.roster, self._policy)
        question.check(terms)
        batched = (
            isinstance(question, PatientSum)
            and vars(type(question)).get("batched", False)
            and terms.checked >= references.used
        )
        return Admitted(question, sites, batched)


def _noise_of(release: str, *, plan: Plan, run: Run, extra: float) -> Noise:
    """`extra` is in the round's digest, so every site whose mask cancels has added as much."""
    if release not in plan.releases:
        raise Refusal(Code.BEYOND_STUDY, f"The study plans no release {release[:80]!r}.")
    if not plan.is_sampled:
        planned = plan.noise[release]
        return planned.model_copy(update={"multiplier": planned.multiplier * extra})
    if extra != 1:
        raise Refusal(Code.BEYOND_STUDY, "The noise of a sampled plan cannot change.")
    # The ledger's if the release has begun: working out a sampled plan takes seconds.
    begun = (noise for noise, _ in run.spending if noise.release == release)
    return next(begun, None) or plan.noise[release]


def check_spending(spending: Mapping[Noise, int], plan: Plan) -> None:
    """Without sampling, a release may be made once more for each site that has left.

    A running total is then sound, however the coordinator chose (Smith and Thakurta, 2022).
    """
    privacy, made = plan.agreement.study.privacy, Counter[str]()
    spare = 0 if plan.is_sampled else len(plan.agreement.sites) - len(plan.roster.cards)
    for noise, steps in spending.items():
        made[noise.release] += steps
        release = plan.releases.get(noise.release)
        if release is None or made[noise.release] > release.steps + spare:
            raise Refusal(Code.BUDGET, "The round would make more releases than the study plans.")
    if spare and epsilon_spent(spending, delta=privacy.delta) > (privacy.epsilon or 0):
        raise Refusal(Code.BUDGET, "The round would spend more than the study's epsilon.")


def _check_sizes(questions: Sequence[Question], study: Study) -> None:
    repeats, unchecked, words = Counter[type](), 0, 0
    for question in questions:
        lengths = [length for shape in question.shapes(study).values() for length in shape]
        words += word_count(question.size(study), halved=question.halved())
        if min(lengths, default=0) < 0 or words > MAX_REPLY_WORDS:
            raise Refusal(
                Code.BEYOND_STUDY, f"The answers are over {8 * MAX_REPLY_WORDS >> 30} GB."
            )
        if type(question).check is not Question.check:
            repeats[type(question)] += 1
        if "check" not in vars(type(question)):
            unchecked += question.size(study)
    most = _MOST_OF_A_KIND * (len(study.modalities) + 1)
    if unchecked > MAX_UNCHECKED_WORDS or max(repeats.values(), default=0) > most:
        raise Refusal(Code.BEYOND_STUDY, "The round asks for more than the study needs.")


def may_go_on(sites: Sequence[str], site: str, agreement: Agreement, run: Run) -> bool:
    """Whether it is still the same run with these sites: each noisy total is private by itself."""
    if list(sites) == run.sites:
        return True
    stay = [name for name in run.sites if name in sites]
    if agreement.study.privacy.epsilon is None or site not in sites or list(sites) != stay:
        return False
    before, after = (Plan(agreement, Roster(agreement, own)) for own in (run.sites, sites))
    return before.releases == after.releases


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


def _check_holders(site: str, plan: Plan, policy: Policy) -> None:
    """A total over all sites has parts that only the holders of one modality add to."""
    for name in plan.agreement.study.modalities:
        holders = plan.roster.holders((name,))
        if site in holders and len(holders) < policy.min_sites:
            raise Refusal(Code.FLOORS, f"{len(holders)} of the sites hold {name}: under min_sites.")


def _check_noise(question: Question, sites: int) -> None:
    """The noise must show in the fixed point, and take at most half of a site's range."""
    deviation = 0.0
    if isinstance(question, PatientSum) and question.noise:
        deviation = question.noise.multiplier * question.sensitivity()
    if not _LEAST_DEVIATION <= deviation <= LARGEST_TOTAL / sites / 2 / FARTHEST_DRAW:
        raise Refusal(Code.NEEDS_PRIVACY)


def _check_floors(question: Question, site: str, roster: Roster, policy: Policy) -> None:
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
