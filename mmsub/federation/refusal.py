"""Why a site did not answer. The coordinator gets a code and its fixed text, and nothing else."""

from enum import IntEnum

from mmsub._util.errors import MmsubError


class Code(IntEnum):
    # Flower uses the small numbers.
    FAILED = 100
    VERSION = 101
    NOT_APPROVED = 102
    POLICY = 103
    SITES = 104
    FLOORS = 105
    NEEDS_PRIVACY = 106
    BUDGET = 107
    ALREADY_ANSWERED = 108
    DATA_CHANGED = 109
    BEYOND_STUDY = 110
    MALFORMED = 111
    OUT_OF_RANGE = 112
    MISSING_BUNDLE = 113
    BEHIND = 114
    NEWER = 115

    @classmethod
    def for_protocols(cls, *, site: int, coordinator: int) -> Code | None:
        return None if site == coordinator else cls.VERSION if site < coordinator else cls.NEWER

    @property
    def text(self) -> str:
        return _TEXTS[self]


_TEXTS = {
    Code.FAILED: "It could not compute its answer. Its own log has the cause.",
    Code.VERSION: "The site speaks an older protocol than the coordinator, and must upgrade mmsub.",
    Code.NEWER: "The coordinator speaks an older protocol than the site, and must upgrade mmsub.",
    Code.NOT_APPROVED: "It has not approved this study and list of sites. Ask it to approve them.",
    Code.POLICY: "The study breaks its policy. Its own log names the rule.",
    Code.SITES: "Its approval does not allow this set of sites. Wait for the missing ones.",
    Code.FLOORS: "A total would cover fewer sites or patients than its policy allows.",
    Code.NEEDS_PRIVACY: "The question has no differential privacy, which the study promised.",
    Code.BUDGET: "Its privacy budget, or the study's own, is spent.",
    Code.ALREADY_ANSWERED: "It has answered this round, and not to this question. Start a new run.",
    Code.DATA_CHANGED: "Its data changed in mid-run. Restore the data, or start a new run.",
    Code.BEYOND_STUDY: "The question is not in the plan of the study that it approved.",
    Code.MALFORMED: "It could not read the question.",
    Code.OUT_OF_RANGE: "Its answer was not finite, or too large to sum. It should check its data.",
    Code.MISSING_BUNDLE: "It no longer holds arrays that an earlier round sent.",
    Code.BEHIND: "Its ledger lacks earlier rounds, as after a backup is restored. Run again.",
}


class Refusal(MmsubError):
    """`detail` is for the site's own log."""

    def __init__(self, code: Code, detail: str = "") -> None:
        super().__init__(detail or code.text)
        self.code = code
