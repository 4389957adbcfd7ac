"""Turns what users bring (ONNX, Caffe2 nets, torch modules, files of tensors) into a graph and its feeds."""

from fakelowp.frontends.loading import ModelLoader, is_caffe2, load_model

__all__ = ["ModelLoader", "is_caffe2", "load_model"]
