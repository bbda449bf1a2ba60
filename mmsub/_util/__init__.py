"""Errors, files, progress and devices: what any layer may use."""
