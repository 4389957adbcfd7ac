"""Operators that rearrange, select, make or cast elements. Both engines run the one NumPy function."""
