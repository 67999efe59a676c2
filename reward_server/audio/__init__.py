"""Resampling and spectral features, on any device."""
