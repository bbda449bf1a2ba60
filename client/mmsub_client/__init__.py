"""A hospital."""

import mmsub._util.offline  # noqa: F401
