"""Comparisons, logic, bit operations and control flow. Both engines run the one NumPy function."""
