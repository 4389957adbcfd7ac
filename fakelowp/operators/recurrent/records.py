"""Bodies of the recurrent layers, unrolled in time. A state is a step, so it may be wider than the format."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.builder import Builder
from fakelowp.operators.bodies import chosen, composite, part
from fakelowp.operators.quantised.records import CODES, FROM_CODES, dynamic_product
from fakelowp.records import Role, Trait

# Each activation's operator, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    op.lower(): (op, defaults)
    for op, defaults in {
        **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
        **dict.fromkeys(("Elu", "ThresholdedRelu"), (1.0,)),
        "LeakyRelu": (0.01,),
        "HardSigmoid": (0.2, 0.5),
        "Affine": (1.0, 0.0),
        "ScaledTanh": (1.0, 1.0),
    }.items()
}


class _Direction(NamedTuple):
    """What a cell needs, for one direction of a layer."""

    b: Builder
    recur: Sequence[Callable[[str], str]]  # the recurrent product and its bias, for each group of gates
    peepholes: Sequence[str]
    activations: Sequence[Callable[..., str]]
    clip: float | None

    def gate(self, which: int, x: str, step: str) -> str:
        return self.activations[which](
            self.b("Clip", x, -self.clip, self.clip) if self.clip else x, step=step
        )


def _activation(b: Builder, name: str, parameters: Sequence[Iterator[float]]) -> Callable[..., str]:
    op, defaults = chosen("activation", name.lower(), _ACTIVATIONS)
    given = [next(each, default) for each, default in zip(parameters, defaults, strict=False)]
    if op == "Affine":
        return lambda x, step: b("Add", b("Mul", x, given[0]), given[1], step=step)
    if op == "ScaledTanh":
        return lambda x, step: b("Mul", b("Tanh", b("Mul", x, given[1])), given[0], step=step)
    attributes: dict[str, Any] = dict(zip(("alpha", "beta"), given, strict=False))
    return partial(b, op, **attributes)


def _layer(
    b: Builder,
    cell: Callable[..., Sequence[str]],
    groups: Sequence[int],
    usual: Sequence[str],
    inputs: Sequence[str],
    initial: Sequence[str],
    peepholes: str = "",
    grids: Sequence[str] = (),
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
) -> list[str]:
    """`groups` counts the gates that share a recurrent product, and `usual` names the default activations.

    With `grids`, the scale and the zero point of each, the weights are codes, and transposed.
    """
    x, w, r, bias, lengths = inputs
    orders = chosen("direction", direction, {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]})
    times, batch = b.shape(x)[:2][:: -1 if layout else 1]
    size = hidden_size or b.shape(r)[1 if grids else 2]
    if b.shape(r) != (wanted := (len(orders), *(sum(groups) * size, size)[:: -1 if grids else 1])):
        raise Error(f"the recurrent weights must have shape {list(wanted)}, not {list(b.shape(r))}")
    x, *initial = (
        b("Transpose", each, perm=(1, 0, 2)) if each and layout else each for each in (x, *initial)
    )
    parameters = iter(activation_alpha), iter(activation_beta)
    functions = [_activation(b, name, parameters) for name in activations or [*usual] * len(orders)]
    results = []

    def own(at: int, tensor: str, parts: Sequence[int] = ()) -> Any:
        """That of this direction; with `parts`, cut into so many gates each."""
        whole = tensor and b("Gather", tensor, np.array(at))
        return (
            b.several(len(parts), "Split", whole, np.multiply(parts, size))
            if whole and parts
            else [whole] * 3
        )

    def linear(step: str, weights: str, shift: str, grid: Sequence[str], x: str) -> str:
        if grid:
            return dynamic_product(b, x, weights, grid[0], grid[1], shift)
        return b("Gemm", x, weights, shift, transB=1, step=step)

    for at, order in enumerate(orders):
        (w_bias, *biases), grid = own(at, bias, [sum(groups), *groups]), [own(at, each)[0] for each in grids]
        pairs = zip(own(at, r, () if grids else groups), biases, strict=False)
        recur = [partial(linear, "recurrent", weights, shift, grid[2:]) for weights, shift in pairs]
        way = _Direction(b, recur, own(at, peepholes, [1] * 3), functions[at * len(usual) :], clip)
        projected = linear("inputs", own(at, w)[0], w_bias, grid[:2], x)
        states = [own(at, each)[0] or b.constant(np.zeros((batch, size), np.float32)) for each in initial]
        outputs = [""] * times
        for time in range(times)[::order]:
            old, states = states, [*cell(way, b("Gather", projected, np.array(time)), *states)]
            outputs[time] = states[0]
            if lengths:
                runs = b("Greater", b("Unsqueeze", lengths, [1]), np.array(time))
                outputs[time] = b("Where", runs, states[0], 0)
                states = [b("Where", runs, *pair) for pair in zip(states, old, strict=True)]
        results.append([_stack(b, outputs, layout), *states])
    y, *last = zip(*results, strict=True)
    return [_stack(b, y, 1 + layout), *(_stack(b, each, layout) for each in last)]


def _stack(b: Builder, tensors: Sequence[str], axis: int) -> str:
    return b("Concat", *(b("Unsqueeze", each, [axis]) for each in tensors), axis=axis)


def _plain_cell(way: _Direction, x: str, h: str) -> list[str]:
    return [way.gate(0, way.b("Add", x, way.recur[0](h), step="gates"), "hidden")]


def _gated_cell(reset_last: int, size: int, way: _Direction, x: str, h: str) -> list[str]:
    b = way.b
    gates = way.gate(0, b("Add", part(b, x, 1, 0, 2 * size), way.recur[0](h), step="gates"), "opened")
    update, reset = b.several(2, "Split", gates, axis=1, num_outputs=2)
    recalled = b("Mul", reset, way.recur[1](h)) if reset_last else way.recur[1](b("Mul", reset, h))
    new = way.gate(1, b("Add", part(b, x, 1, 2 * size), recalled), "candidate")
    return [b("Add", b("Mul", b("Sub", 1, update), new), b("Mul", update, h), step="hidden")]


def _memory_cell(coupled: int, way: _Direction, x: str, h: str, c: str) -> list[str]:
    b = way.b
    i, o, f, new = b.several(4, "Split", b("Add", x, way.recur[0](h), step="gates"), axis=1, num_outputs=4)

    def gate(x: str, peephole: str, c: str, step: str) -> str:
        return way.gate(0, b("Add", x, b("Mul", peephole, c)) if peephole else x, step)

    i = gate(i, way.peepholes[0], c, "input_gate")
    f = b("Sub", 1, i) if coupled else gate(f, way.peepholes[2], c, "forget_gate")
    c = b("Add", b("Mul", f, c), b("Mul", i, way.gate(1, new, "candidate")), step="cell")
    o = gate(o, way.peepholes[1], c, "output_gate")
    return [b("Mul", o, way.activations[2](c, step="squashed"), step="hidden"), c]


_recurrent: Any = partial(
    composite, traits=Trait.COMPUTES | Trait.SUMS, roles=(*[Role.DATA] * 4, Role.INDEX, Role.DATA)
)


@_recurrent("RNN")
def _rnn(b: Builder, *inputs: str, **attributes: Any) -> list[str]:
    inputs += ("",) * 3
    return _layer(b, _plain_cell, [1], ["Tanh"], inputs[:5], inputs[5:6], **attributes)


@_recurrent("GRU")
def _gru(b: Builder, *inputs: str, linear_before_reset: int = 0, **attributes: Any) -> list[str]:
    inputs += ("",) * 3
    cell = partial(_gated_cell, linear_before_reset, b.shape(inputs[2])[-1])
    return _layer(b, cell, [2, 1], ["Sigmoid", "Tanh"], inputs[:5], inputs[5:6], **attributes)


@_recurrent("LSTM")
@composite(
    "com.microsoft.DynamicQuantizeLSTM",
    FROM_CODES | Trait.STAYS_WIDE,
    roles=(Role.DATA, CODES, CODES, Role.DATA, Role.INDEX, *[Role.DATA] * 3, Role.INDEX),
    shapes=lambda *_, **__: [],
)
def _lstm(b: Builder, *inputs: str, input_forget: int = 0, **attributes: Any) -> list[str]:
    inputs, grids = (*inputs, *[""] * 5), inputs[8:]
    cell, usual = partial(_memory_cell, input_forget), ["Sigmoid", "Tanh", "Tanh"]
    return _layer(b, cell, [4], usual, inputs[:5], inputs[5:7], inputs[7], grids, **attributes)
