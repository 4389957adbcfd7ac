"""Batch, layer, RMS, instance and group normalisation."""
