"""Fourier transforms, windows and noise."""
