"""Federated multimodal cancer subtyping. Research software, not a medical device."""

from mmsub._version import __version__

__all__ = ["__version__"]
