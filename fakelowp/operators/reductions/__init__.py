"""The Reduce operators and CumSum."""
