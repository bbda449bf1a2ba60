"""Hospitals on one machine."""

import mmsub.offline  # noqa: F401
