"""Measures speed and accuracy. Times are ratios within one run, and need a quiet machine."""
