"""Fusions. Each public module is one kind; a third party adds an entry point to this group."""

from mmsub.learning.base import Fusion

__all__ = ["Fusion"]
