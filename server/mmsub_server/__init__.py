"""The coordinator."""

import mmsub.offline  # noqa: F401
