"""Calibration and metrics, from patients or from totals."""
