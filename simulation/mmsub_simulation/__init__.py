"""Hospitals on one machine."""
