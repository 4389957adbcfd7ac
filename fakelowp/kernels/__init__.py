"""SIMD kernels, generated as LLVM IR for each arithmetic and compiled for this CPU.

Shapes, strides and the order of summation are run-time data, so a new shape compiles nothing.
"""
