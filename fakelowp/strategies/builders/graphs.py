"""Random graphs, which chain any of the layers with branches and shared tensors."""

from collections.abc import Mapping

from fakelowp.operators import OWN
from fakelowp.strategies.sketch import Builder, Layer, Sketch

# Real models are mostly made of these, and so are the patterns that compilers fuse.
_COMMON = ("Add", "Mul", "Relu", "MatMul", "Gemm", "Conv", "Transpose", "Reshape")
_PATTERNS = ("MulAdd", "MulAdd", "MatMulAdd", "ConvBatchNorm", "SkipConnection", "Shuffle", "Shuffle")
_MOST_ELEMENTS = 2048


class RandomGraphs:
    def __init__(self, builders: Mapping[str, Builder]) -> None:
        # Few backends have Caffe2's own operators, and one such node would rule a whole graph out.
        self._layers = {
            name: layer
            for name, layer in builders.items()
            if isinstance(layer, Layer)
            and name not in (*OWN, "LayerNormAffine", "MLP", "ResidualBlock", "Int8MLP")
            and "Quantize" not in name
        }
        self._names = {
            rank: [
                name
                for name in (*(_COMMON + _PATTERNS) * 5, *self._layers)
                if rank in self._layers[name].ranks
            ]
            for rank in range(6)
        }

    def __call__(self, s: Sketch) -> None:
        s.data("x", s.shape((1, 2, 2, 2, 3, 3, 4, 4, 4), most=33))
        for step in range(s.pick("steps", (1, 2, 3, 3, 4, 4, 5, 6))):
            with s.scope(f"n{step}"):
                usable = [each for each in s.floats if each.size <= _MOST_ELEMENTS and each.rank < 6]
                if s.pick("present", (False, *[True] * 15)) or not s.nodes:
                    x = usable[-1 - s.pick("reads", (0, 0, 0, 0, 0, *range(min(len(usable), 4))))]
                    self._layers[s.pick("operator", self._names[x.rank])].apply(s, x)
        # A compiler must not fuse away a tensor that is also an output.
        if s.rarely("exposes a tensor", 4):
            s.exposed.append(s.nodes[s.pick("exposed", range(len(s.nodes)))].name)
