"""The proposals that wait at a hospital. None is trusted, and here none sees a patient."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mmsub._util.errors import MmsubError
from mmsub._util.files import write_durably
from mmsub._util.progress import log
from mmsub.deployment.check_in import (
    MAX_PROPOSAL_BYTES,
    MOST_PROPOSALS,
    Decision,
    Notice,
    Standing,
)
from mmsub.deployment.description import printable
from mmsub.deployment.documents import ID_LENGTH, Card, Proposal
from mmsub.federation.agreement import Agreement
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import Frame, Frames
from mmsub.jobs.base import Plan
from mmsub_client.folder import HospitalFolder

MOST_IN_AN_HOUR = 300
_LONGEST_REASON = 500


class Proposals:
    """It keeps only what the last notice lists, so the folder holds at most 16 of 2 MB."""

    def __init__(self, hospital: HospitalFolder) -> None:
        self._hospital = hospital
        self._folder = hospital.folder / "proposals"
        self._arrivals: deque[float] = deque(maxlen=MOST_IN_AN_HOUR)

    def __iter__(self) -> Iterator[Agreement]:
        for path in self._folder.glob("[!.]*.json"):
            # The node may take one away at any moment.
            with suppress(MmsubError, FileNotFoundError):
                yield _parsed(path.stem, path.read_bytes())

    def received(self, fingerprint: str) -> float:
        with suppress(FileNotFoundError):
            return self._file(fingerprint).stat().st_mtime
        return time.time()

    def decision(self, agreement: Agreement) -> Decision:
        hospital = self._hospital
        if hospital.declined_mark(agreement.fingerprint).exists():
            return Decision.DECLINED
        if hospital.objections(agreement):
            return Decision.AGAINST_POLICY
        return Decision.APPROVED if agreement.fingerprint in hospital.approved else Decision.WAITING

    def check_in(self, frames: Frames) -> Frames:
        hospital = self._hospital
        try:
            notice = Notice.model_validate_json(bytes(frames[0]))
            attached = dict(zip(notice.attached, frames[1:], strict=True))
        except ValueError, IndexError:
            raise Refusal(
                Code.MALFORMED, f"A notice is damaged, or has over {MOST_PROPOSALS} proposals."
            ) from None
        for path in self._folder.glob("*"):
            if path.stem not in notice.open:
                path.unlink()
        for fingerprint in set(notice.withdrawn) & set(hospital.unfinished):
            log.info("The coordinator has withdrawn %s.", fingerprint[:ID_LENGTH])
            hospital.withdraw_approval(fingerprint)
        decisions = dict.fromkeys(notice.open, Decision.NOT_RECEIVED)
        decisions |= {agreement.fingerprint: self.decision(agreement) for agreement in self}
        for fingerprint, content in attached.items():
            if decisions.get(fingerprint) is Decision.NOT_RECEIVED:
                decisions[fingerprint] = self._take(fingerprint, content)
        awaits = [f for f in (*hospital.wanted, *hospital.unfinished) if f not in decisions]
        card = Card.load(hospital.card_file).site
        standing = Standing(card=card, decisions=decisions, awaits=awaits[:MOST_PROPOSALS])
        return [standing.model_dump_json().encode()]

    def _take(self, fingerprint: str, content: Frame) -> Decision:
        name = fingerprint[:ID_LENGTH]
        # First, and with no line in the log, which a flood would otherwise fill.
        if self._is_flooded():
            return Decision.TOO_MANY
        self._arrivals.append(time.monotonic())
        if self._is_flooded():
            log.warning("%d proposals came within an hour, so more are refused.", MOST_IN_AN_HOUR)
        if len(content) > MAX_PROPOSAL_BYTES:
            log.warning("Proposal %s is %s.", name, Decision.OVERSIZED)
            return Decision.OVERSIZED
        try:
            agreement = _parsed(fingerprint, content := bytes(content))
        except MmsubError as error:
            log.warning("Proposal %s is refused: %s", name, printable(str(error)[:_LONGEST_REASON]))
            return Decision.UNREADABLE
        write_durably(self._file(fingerprint), content)
        decision = self.decision(agreement)
        log.info("Proposal %s is %s. See `mmsub client review %s`.", name, decision, name)
        return decision

    def _is_flooded(self) -> bool:
        arrivals = self._arrivals
        return len(arrivals) == arrivals.maxlen and time.monotonic() < arrivals[0] + 3600

    def _file(self, fingerprint: str) -> Path:
        return self._folder / f"{fingerprint}.json"


def _parsed(fingerprint: str, content: bytes) -> Agreement:
    try:
        agreement = Proposal.model_validate_json(content).agreement
        Plan(agreement)
    # Any installed plug-in may read its own section, and fail in its own way.
    except Exception as error:
        raise MmsubError(str(error)) from None
    if agreement.fingerprint != fingerprint:
        raise MmsubError("It has another fingerprint here than at the coordinator.")
    return agreement
