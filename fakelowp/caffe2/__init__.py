"""Caffe2's Python API, for FakeLowP's nets and tests. Nothing is shadowed until `install` is called."""

from fakelowp.caffe2.installing import install

__all__ = ["install"]
