"""The stages after the fusion: calibration, figures and delivery.

Importing this package makes all of their questions known to a site.
"""

from mmsub.assessment.delivery import Delivery
from mmsub.assessment.exact import assess_exactly
from mmsub.assessment.private import assess_privately

__all__ = ["Delivery", "assess_exactly", "assess_privately"]
