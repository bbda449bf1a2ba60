"""What a coordinator and a node say between jobs. No patient has a part in any of it.

The coordinator sends a `Notice`, followed by the agreements that the site lacks. The site replies
with its `Standing`. A node signs in again when it has news, which the coordinator takes as a cue.
"""

from enum import StrEnum

from pydantic import BaseModel, Field

from mmsub.federation.agreement import Digest, SiteCard

CHECK_IN = "check_in"
MOST_PROPOSALS = 16
MAX_PROPOSAL_BYTES = 2 << 20


class Decision(StrEnum):
    """What a site says of a proposal. The reasons stay at the site."""

    NOT_RECEIVED = "not received"
    WAITING = "waiting"
    APPROVED = "approved"
    DECLINED = "declined"
    AGAINST_POLICY = "refused: it breaks the site's policy, or alters its card"
    OVERSIZED = f"refused: it is over {MAX_PROPOSAL_BYTES >> 20} MB"
    TOO_MANY = "refused: too many proposals came in the last hour"
    UNREADABLE = "refused: the site cannot read it, and may need a newer mmsub or a plug-in"


class Notice(BaseModel):
    """By their fingerprints: the proposals that are `open` to the site, and those `attached`.

    `withdrawn` are among those that the site last said it `awaits`.
    """

    open: list[Digest] = Field(max_length=MOST_PROPOSALS)
    attached: list[Digest] = Field(default_factory=list, max_length=MOST_PROPOSALS)
    withdrawn: list[Digest] = Field(default_factory=list, max_length=MOST_PROPOSALS)


class Standing(BaseModel):
    """`awaits` are approved jobs that are no longer open, whose end or model the site lacks."""

    card: SiteCard
    decisions: dict[Digest, Decision] = Field(max_length=MOST_PROPOSALS)
    awaits: list[Digest] = Field(max_length=MOST_PROPOSALS)
