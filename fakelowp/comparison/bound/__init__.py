"""The `bound` criterion: the values that the claimed precisions allow. docs/criteria.md derives them."""

from fakelowp.comparison.bound.judgement import judge

__all__ = ["judge"]
