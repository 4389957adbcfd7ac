"""Caffe2's int8 operators."""
