"""Downloading a public cBioPortal study."""

from mmsub.fetching._studies import fetch

__all__ = ["fetch"]
