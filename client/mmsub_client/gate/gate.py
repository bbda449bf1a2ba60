"""The one way out of a site: policy and plan, then clipping and noise, masks, and the ledger."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.poly1305 import Poly1305

from mmsub._util.arrays import Floats, Mask
from mmsub._util.parallel import in_blocks
from mmsub.federation import fixed_point
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.question import Noise, PatientSum
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.federation.wire import Frames, Header, ReplyHeader, frame_of, header_digest
from mmsub.jobs.base import Plan
from mmsub.privacy.accounting import epsilon_charged, mu_spent
from mmsub.privacy.masks import Masker
from mmsub.privacy.mechanism import Draws, clipped_sum, noise_deviation, stream_key
from mmsub.privacy.policy import Policy
from mmsub_client.gate.budget import Budgets, enlist
from mmsub_client.gate.ledger import Run
from mmsub_client.gate.rules import (
    Admitted,
    Inbox,
    check_sites,
    check_spending,
    may_go_on,
    read_header,
)
from mmsub_client.gate.store import Reply, SiteStore


class Gate:
    """Answers the rounds of one approved agreement."""

    def __init__(
        self,
        site: Site,
        agreement: Agreement,
        *,
        policy: Policy,
        mask_key: X25519PrivateKey,
        store: SiteStore,
    ) -> None:
        self.site = site
        self.agreement = agreement
        self.policy = policy
        self.store = store
        self._inbox = Inbox(site, policy)
        self._plan = Plan(agreement)
        self._budgets: tuple[object, Budgets] | None = None
        self._secret = mask_key.private_bytes_raw()
        self._objections = policy.objections(agreement, site.name)
        self._masker = Masker(
            site.name,
            mask_key,
            {name: card.mask_key for name, card in agreement.sites.items()},
            agreement=agreement.fingerprint,
            colluding_sites=agreement.study.privacy.colluding_sites,
        )

    def reply(self, frames: Frames) -> Frames:
        """The reply to a round, or a `Refusal`."""
        header = read_header(frames)
        if header.agreement != self.agreement.fingerprint:
            raise Refusal(Code.NOT_APPROVED)
        if self._objections:
            raise Refusal(Code.POLICY, "\n".join(self._objections))
        digest = header_digest(frames[0])
        envelope = ReplyHeader(site=self.site.name, round_digest=digest).model_dump_json().encode()
        if not header.questions:
            return [envelope]

        with self._going_on(header):
            run = self._run_for(header)
            questions = self._inbox.open(header, frames, self._plan, run)
            replayed = header.number < run.rounds
            if replayed and not self.store.was_asked(run, header.number, envelope):
                raise Refusal(Code.ALREADY_ANSWERED)
            charged = run if replayed else self._charged(run, header, questions)
        for admitted in questions:
            admitted.question.keep(self.site.without_patients)
        reply = self.store.stored(run, header.number) if replayed else None
        if reply is None:
            reply = Reply([envelope, *self._answers(questions, digest)])
            self.store.store(run, header.number, reply)
        ledger = self.store.ledger
        ledger.runs = [*(other for other in ledger.runs if other is not run), charged]
        self.store.record(lambda: self._describe(header, questions, reply, charged, replayed))
        self.site.end_round()
        return reply.frames

    def conclude(self) -> None:
        """The site's own work after the run. Call it only once the coordinator is gone."""
        if self.site.folder:
            self._plan.job.conclude(self.agreement, self.site.folder, lambda: self.site)

    def record_refusal(self, code: Code) -> None:
        self.store.record(lambda: refusal_event(self.agreement, code))

    @property
    def _subject(self) -> dict[str, str]:
        return {"study": self.site.study.name, "agreement": self.agreement.fingerprint}

    @contextmanager
    def _going_on(self, header: Header) -> Iterator[None]:
        """Take the run on without a lost site, unless the block refuses the round."""
        run = self.store.ledger.latest(header.agreement)
        is_next = run and run.sites != header.sites and 0 <= run.rounds - header.number <= 1
        if not (run and is_next and may_go_on(header.sites, self.site.name, self.agreement, run)):
            yield
            return
        before = run.sites, run.rounds
        # What the unfinished round spent stays spent, and its number is free again.
        run.sites, run.rounds = header.sites, header.number
        try:
            yield
        except BaseException:
            run.sites, run.rounds = before
            raise

    def _run_for(self, header: Header) -> Run:
        study, ledger = self.site.study, self.store.ledger
        if header.number >= self._plan.most_rounds:
            raise Refusal(Code.BEYOND_STUDY)
        run = ledger.latest(header.agreement)
        if run and run.data != self.site.cohort.digest:
            raise Refusal(Code.DATA_CHANGED)
        if run is None or run.sites != header.sites:
            check_sites(header.sites, self.site.name, self.agreement, run)
            run = Run(
                agreement=header.agreement,
                study=study.name,
                sites=header.sites,
                data=self.site.cohort.digest,
            )
        # A skipped round would count as answered, and its stored answer could leave uncharged.
        if header.number > run.rounds:
            raise Refusal(Code.BEYOND_STUDY, "The coordinator skipped a round.")
        if list(self._plan.roster.cards) != run.sites:
            self._plan = Plan(self.agreement, Roster(self.agreement, run.sites))
        others = (run.sites, [(one.patients, one.charge) for one in ledger.runs if one is not run])
        if not self._budgets or self._budgets[0] != others:
            cohort = self.site.cohort
            found = Budgets(self._plan, self.policy, ledger, self.store.lists, cohort, run)
            self._budgets = others, found
        self._budgets[1].check()
        return run

    @property
    def _taking_part(self) -> Mask:
        """The patients whose budget covers the run. The others add nothing, and nothing shows."""
        assert self._budgets
        return self._budgets[1].taking_part

    def _charged(self, run: Run, header: Header, questions: Sequence[Admitted]) -> Run:
        """The run as it will stand once this round is answered."""
        privacy = self.site.study.privacy
        changes: dict[str, Any] = {"rounds": header.number + 1}
        if privacy.epsilon is not None:
            releases = [q.noise for q, *_ in questions if isinstance(q, PatientSum) and q.noise]
            spending = run.spending_with(releases)
            check_spending(spending, self._plan)
            epsilon = epsilon_charged(spending, planned=privacy.epsilon, delta=privacy.delta)
            mu, is_plain = mu_spent(spending), run.epsilon is not None and run.mu is None
            changes |= {
                "spending": list(spending.items()),
                # A run with a gap in its record is charged in full already.
                "epsilon": max(epsilon, run.epsilon or 0),
                "delta": privacy.delta,
                "approved": privacy.epsilon,
                # The same holds for its mu, which is None if the gap may hide a sampled release.
                "mu": None if mu is None or is_plain else max(mu, run.mu or 0),
            }
            if not run.patients and self._budgets:
                enlist(self.store.ledger, self.store.lists, [run], self._budgets[1].covered)
        return run.model_copy(update=changes)

    def _answers(self, questions: Sequence[Admitted], digest: str) -> Frames:
        # What can fail comes first, so that no work on patients can be timed free of charge.
        masks = self.site.study.privacy.masks
        for admitted in questions if masks else ():
            self._masker.partners(admitted.sites)
        order = sorted(range(len(questions)), key=lambda at: questions[at].question.reads_patients)
        found = {at: self._words(questions[at], digest, at) for at in order}
        answers = [(found[at], admitted.sites) for at, admitted in enumerate(questions)]
        if masks:
            self._masker.mask(answers, round_digest=digest)
        return [frame_of(words) for words, _ in answers]

    def _words(self, admitted: Admitted, digest: str, position: int) -> fixed_point.Words:
        question, sites, study = admitted.question, len(admitted.sites), self.site.study
        site = self.site
        if study.privacy.epsilon is not None and not question.reads_patients:
            site = site.without_patients
        if isinstance(question, PatientSum) and question.noise and site is self.site:
            place = (digest, position)
            values = [self._noisy_sum(question, question.noise, sites, place, admitted.batched)]
        else:
            answer, shapes = question.answer(site), question.shapes(study)
            if {name: np.shape(array) for name, array in answer.items()} != shapes:
                raise ValueError(f"{type(question).__name__} did not give the shapes it promised")
            values = [answer[name] for name in shapes]
        try:
            return fixed_point.encode(values, sites=sites, halved=question.halved())
        except OverflowError:
            raise Refusal(Code.OUT_OF_RANGE) from None

    def _noisy_sum(
        self, question: PatientSum, noise: Noise, sites: int, place: tuple[str, int], batched: bool
    ) -> Floats:
        """A site that has forgotten its answer gives the same again: its mask is the same too."""
        site, privacy = self.site, self.site.study.privacy
        alone = self.policy.add_whole_noise or not privacy.masks
        honest_sites = 1 if alone else max(sites - privacy.colluding_sites, 1)
        deviation = noise_deviation(question, noise, honest_sites=honest_sites)
        context = (*place, site.cohort.digest, self._taking_part.tobytes(), deviation)
        chosen = Draws(self._secret, *context).sample(site, noise) & self._taking_part
        total = clipped_sum(question, site, chosen, batched=batched)
        # Cutting moves two sums no further apart, where an overflow would tell of the patients.
        room = fixed_point.LARGEST_TOTAL / sites / 2
        key = stream_key(self._secret, "digest", *context)

        def cut_and_digest(block: slice) -> bytes:
            own = total[block].clip(-room, room, out=total[block]) * fixed_point.ONE
            # No tag leaves the site, so one key serves all blocks. SHA-256 would be much slower.
            return Poly1305.generate_tag(key, np.rint(own, out=own).astype("<i8").data.cast("B"))

        # The same noise on two sums would cancel in their difference. A slide that cannot be read,
        # or another device, changes the sum and not the data's digest.
        summed = b"".join(in_blocks(cut_and_digest, total))
        noisy = Draws(self._secret, *context, summed).normal(len(total))
        in_blocks(lambda own: np.add(total[own], deviation * noisy[own], out=noisy[own]), noisy)
        return noisy

    def _describe(
        self,
        header: Header,
        questions: Sequence[Admitted],
        reply: Reply,
        run: Run,
        replayed: bool,
    ) -> dict[str, Any]:
        study = self.site.study
        return {
            **self._subject,
            "event": "replay" if replayed else "answer",
            "round": header.number,
            "stage": header.stage,
            "questions": [
                {
                    "kind": type(question).__name__,
                    "modalities": sorted({m for s in question.scopes() for m in s.modalities}),
                    "shapes": question.shapes(study),
                    "masked_among": len(sites) if study.privacy.masks else 1,
                }
                for question, sites, _ in questions
            ],
            "bytes": sum(map(len, reply.frames)),
            "sha256": reply.sha256,
            "epsilon": run.epsilon,
        }


def refusal_event(agreement: Agreement, code: Code) -> dict[str, str]:
    subject = {"study": agreement.study.name, "agreement": agreement.fingerprint}
    return {**subject, "event": "refusal", "code": code.name, "text": code.text}
