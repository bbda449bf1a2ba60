"""Why the model made a call. An explanation is made at the site, and stays there."""

from mmsub.explanation.cohort import explain
from mmsub.explanation.page import Explanation

__all__ = ["Explanation", "explain"]
