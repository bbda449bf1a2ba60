"""Why the model made a call. An explanation is made at the site, and stays there."""

from mmsub.explanation._explain import explain
from mmsub.explanation._result import Explanation

__all__ = ["Explanation", "explain"]
