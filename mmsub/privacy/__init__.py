"""Masks, differential privacy and the floors on totals."""
