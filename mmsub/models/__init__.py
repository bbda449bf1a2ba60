"""Models. Each public module is one kind; a third party adds an entry point to this group."""

from mmsub.learning.base import Model, Trained

__all__ = ["Model", "Trained"]
