"""The coordinator."""

import mmsub._util.offline  # noqa: F401
