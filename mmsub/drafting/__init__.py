"""Drafting a study file and a data file from a user's tables."""

from mmsub.drafting.draft import Draft, init

__all__ = ["Draft", "init"]
