"""Modalities. Each public module is one kind; a third party adds an entry point to this group."""

from mmsub.study.plugins import Modality

__all__ = ["Modality"]
