"""Hospitals on one machine."""

from typing import TYPE_CHECKING

import mmsub._util.offline  # noqa: F401
from mmsub._util.lazy import lazy_names

if TYPE_CHECKING:
    from mmsub_simulation.comparison.running import compare
    from mmsub_simulation.demonstration import demo
    from mmsub_simulation.evaluation import evaluate
    from mmsub_simulation.simulation import simulate
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "compare": "comparison.running",
            "demo": "demonstration",
            "evaluate": "evaluation",
            "simulate": "simulation",
        },
    )

__all__ = ["compare", "demo", "evaluate", "simulate"]
