"""The stages after the fusion: calibration, figures, and delivery. Sites know these questions."""

from mmsub.assessment.delivery import Delivery

__all__ = ["Delivery"]
