"""The one way out of a site: policy, then clipping and noise, then masks, then the logbook."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from mmsub.federation import fixed_point
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.question import PatientSum, Question
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.federation.wire import Frames, Header, ReplyHeader, header_digest
from mmsub.jobs.train import Train
from mmsub.privacy.accounting import epsilon_spent
from mmsub.privacy.masks import Masker
from mmsub.privacy.mechanism import clipped_sum, noise_share
from mmsub.privacy.policy import Policy
from mmsub_client.gate.ledger import Run
from mmsub_client.gate.rules import Inbox, check_budget, check_question, check_sites, read_header
from mmsub_client.gate.store import SiteStore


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
        self._halted = False
        self._inbox = Inbox(site.name)
        self._roster = Roster(agreement)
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
        if self._halted:
            raise Refusal(Code.FAILED, "A private answer failed. Find the cause, then restart.")
        digest = header_digest(frames[0])
        envelope = ReplyHeader(site=self.site.name, round_digest=digest).model_dump_json().encode()
        if not header.questions:
            return [envelope]

        study, run = self.site.study, self._run_for(header)
        questions = self._inbox.open(header, frames, self._roster)
        for question, _ in questions:
            check_question(question, self.site.name, study, self._roster, self.policy)
        reply = self.store.stored(run, header.number)
        replayed = header.number < run.rounds
        if (reply[0] != envelope) if reply else replayed:
            raise Refusal(Code.ALREADY_ANSWERED)

        charged = run if replayed else self._charged(run, header, [q for q, _ in questions])
        if reply is None:
            # Whether an answer fails is not covered by the noise, so it can be tried only once.
            self._halted = study.privacy.epsilon is not None
            reply = [envelope, *self._answers(questions, digest)]
            self._halted = False
            self.store.store(run, header.number, reply)
        ledger = self.store.ledger
        ledger.runs = [*(other for other in ledger.runs if other is not run), charged]
        self.store.record(lambda: self._describe(header, questions, reply, charged, replayed))
        self.site.end_round()
        return reply

    def record_refusal(self, code: Code) -> None:
        refusal = {"event": "refusal", "code": code.name, "text": code.text}
        self.store.record(lambda: {**self._subject, **refusal})

    @property
    def _subject(self) -> dict[str, str]:
        return {"study": self.site.study.name, "agreement": self.agreement.fingerprint}

    def _run_for(self, header: Header) -> Run:
        study, ledger = self.site.study, self.store.ledger
        if header.number >= Train().most_rounds(study):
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
        check_budget(study, self.policy, ledger, run)
        if list(self._roster.cards) != run.sites:
            self._roster = Roster(self.agreement, run.sites)
        return run

    def _charged(self, run: Run, header: Header, questions: Sequence[Question]) -> Run:
        """The run as it will stand once this round is answered."""
        privacy = self.site.study.privacy
        changes: dict[str, Any] = {"rounds": header.number + 1}
        if privacy.epsilon is not None:
            releases = [q.noise for q in questions if isinstance(q, PatientSum) and q.noise]
            spending = run.spending_with(releases)
            epsilon = epsilon_spent(spending, delta=privacy.delta)
            if epsilon > privacy.epsilon:
                raise Refusal(Code.BUDGET, "The round would spend more than the study's epsilon.")
            changes |= {
                "spending": list(spending.items()),
                # The accountant's rounding must not lower what is spent.
                "epsilon": max(epsilon, run.epsilon or 0),
                "delta": privacy.delta,
            }
        return run.model_copy(update=changes)

    def _answers(self, questions: Sequence[tuple[Question, Sequence[str]]], digest: str) -> Frames:
        answers = [(self._words(question, len(sites)), sites) for question, sites in questions]
        if self.site.study.privacy.masks:
            self._masker.mask(answers, round_digest=digest)
        return [words.tobytes() for words, _ in answers]

    def _words(self, question: Question, sites: int) -> fixed_point.Words:
        privacy = self.site.study.privacy
        if isinstance(question, PatientSum) and question.noise:
            alone = self.policy.add_whole_noise or not privacy.masks
            isolate = not self.policy.trust_coordinator
            total = clipped_sum(question, question.noise, self.site, isolate=isolate)
            total += noise_share(
                len(total),
                deviation=question.noise.multiplier * question.sensitivity(),
                honest_sites=1 if alone else max(sites - privacy.colluding_sites, 1),
            )
            values = [total]
        else:
            answer, shapes = question.answer(self.site), question.shapes(self.site.study)
            if {name: np.shape(array) for name, array in answer.items()} != shapes:
                raise ValueError(f"{type(question).__name__} did not give the shapes it promised")
            values = [answer[name] for name in shapes]
        try:
            return fixed_point.encode(values, sites=sites)
        except OverflowError:
            raise Refusal(Code.OUT_OF_RANGE) from None

    def _describe(
        self,
        header: Header,
        questions: Sequence[tuple[Question, Sequence[str]]],
        reply: Frames,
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
                for question, sites in questions
            ],
            "bytes": sum(map(len, reply)),
            "sha256": hashlib.sha256(b"".join(reply)).hexdigest(),
            "epsilon": run.epsilon,
        }
