"""Caffe2's SparseLengths operators, and their fused tables."""
