"""Arithmetic and library functions on single elements."""
