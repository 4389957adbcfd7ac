"""Sweeps: many generated cases, spread over processes, with results that survive and are sorted by cause.

plan -> night -> workers -> tasks -> store -> summary -> reports
"""
