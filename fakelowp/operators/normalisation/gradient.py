"""Gradients of the normalisations."""

from fakelowp.operators.backward import Backward, gradient


def _normalisation(b: Backward) -> list[str]:
    rank = len(b.shape(b.x))
    axes = list(range(b.settings["axis"] % rank, rank))

    def mean(name: str) -> str:
        return b("ReduceMean", name, axes, keepdims=1)

    def centred(name: str) -> str:
        return b("Sub", name, mean(name)) if b.node.op == "LayerNormalization" else name

    deviation = centred(b.x)
    spread = b("Sqrt", b("Add", mean(b("Mul", deviation, deviation)), b.settings["epsilon"]))
    normal, scaled = b("Div", deviation, spread), b("Mul", b.dy, b.inputs[1])
    dx = b("Div", b("Sub", centred(scaled), b("Mul", normal, mean(b("Mul", scaled, normal)))), spread)
    return b.broadcast_back(dx, b("Mul", b.dy, normal), b.dy)


def _batch_normalisation(b: Backward) -> list[str]:
    shape = b.shape(b.x)
    axes = [0, *range(2, len(shape))]
    scale, _, centre, variance = (
        b.reshape(name, (shape[1], *[1] * (len(shape) - 2))) for name in b.inputs[1:]
    )

    def mean(name: str) -> str:
        return b("ReduceMean", name, axes, keepdims=1)

    is_training = b.settings["training_mode"]
    deviation = b("Sub", b.x, mean(b.x) if is_training else centre)
    variance = mean(b("Mul", deviation, deviation)) if is_training else variance
    spread = b("Sqrt", b("Add", variance, b.settings["epsilon"]))
    normal = b("Div", deviation, spread)
    weighted = b("Mul", b.dy, normal)
    dx = b("Sub", b("Sub", b.dy, mean(b.dy)), b("Mul", normal, mean(weighted))) if is_training else b.dy
    sums = [b("ReduceSum", name, axes, keepdims=0) for name in (weighted, b.dy)]
    return [b("Mul", dx, b("Div", scale, spread)), *sums]


gradient.update(
    {
        "LayerNormalization": _normalisation,
        "RMSNormalization": _normalisation,
        "BatchNormalization": _batch_normalisation,
    }
)
