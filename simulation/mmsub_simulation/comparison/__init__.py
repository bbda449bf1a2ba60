"""Comparing fusions over combinations of modalities, as in the paper's Tables 1 to 3."""

from mmsub_simulation.comparison.running import Comparison, compare

__all__ = ["Comparison", "compare"]
