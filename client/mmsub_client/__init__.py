"""A hospital."""

import mmsub.offline  # noqa: F401
