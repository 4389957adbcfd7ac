"""Operators that read an image at computed places, and those that work on boxes."""
