"""A net in single-assignment form. Caffe2 overwrites blobs, and a graph may not."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from fakelowp.frontends.caffe2.schema import OperatorDef


@dataclass(frozen=True, eq=False)
class NetStep:
    """An operator, with the names that its blobs have at that point of the net."""

    op: OperatorDef
    position: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.op.type} {self.op.name or next(iter(self.op.output), self.position)!r}"

    def with_names(self, names: Mapping[str, str]) -> "NetStep":
        inputs, outputs = (
            tuple(names.get(name, name) for name in side) for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)

    def renamed(self) -> OperatorDef:
        op = OperatorDef()
        op.CopyFrom(self.op)
        op.input[:], op.output[:] = self.inputs, self.outputs
        return op


def single_assignment(
    ops: Sequence[OperatorDef], kept: Collection[str] | None = None
) -> tuple[list[NetStep], dict[str, str]]:
    """The steps, and the last name of each blob that they write.

    The k-th write to `a` becomes `a_k`. Inputs keep their names, and so does the last write to any
    other blob in `kept`, which by default holds them all.
    """
    taken = {name for op in ops for name in (*op.input, *op.output)}
    writes_left = Counter(name for op in ops for name in op.output)
    versions: Counter[str] = Counter()
    latest: dict[str, str] = {}
    given: set[str] = set()

    def write(name: str) -> str:
        writes_left[name] -= 1
        if not writes_left[name] and name not in given and (kept is None or name in kept):
            latest[name] = name
            return name
        versions[name] = max(versions[name], int(name in given))
        while (fresh := f"{name}_{versions[name]}") in taken:
            versions[name] += 1
        taken.add(fresh)
        latest[name] = fresh
        return fresh

    steps = []
    for position, op in enumerate(ops):
        given.update(name for name in op.input if name not in latest)
        inputs = tuple(latest.get(name, name) for name in op.input)
        steps.append(NetStep(op, position, inputs, tuple(map(write, op.output))))
    return steps, latest


def free_inputs(steps: Sequence[NetStep]) -> list[str]:
    """What the steps read and do not write, in order of first use."""
    written = {name for step in steps for name in step.outputs}
    return list(dict.fromkeys(name for step in steps for name in step.inputs if name not in written))
