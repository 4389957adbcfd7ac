"""The `noise` criterion: the error that the claimed precisions are likely to give. See docs/criteria.md."""

from fakelowp.comparison.noise.judgement import Noise

__all__ = ["Noise"]
