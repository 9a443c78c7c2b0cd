"""Metrics, calibration and gate coverage."""
