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


def with_aliases_copied(ops: Sequence[OperatorDef]) -> list[OperatorDef]:
    """An Alias shares its input's memory, so what is done in place to either is copied to the other."""
    sharing, result = Sharing(), []
    for op in ops:
        result.append(op)
        for name in op.output:
            copies = sorted(sharing.written(name, keeps_memory=name in op.input))
            result += [OperatorDef(type="Copy", input=[name], output=[other]) for other in copies]
        sharing.note(op)
    return result


class Sharing:
    """Which blobs have the same memory."""

    def __init__(self) -> None:
        self._groups: dict[str, set[str]] = {}

    def note(self, op: OperatorDef) -> None:
        if op.type == "Alias":
            group = self._groups[op.output[0]] = self._groups.setdefault(op.input[0], {op.input[0]})
            group.add(op.output[0])

    def written(self, name: str, keeps_memory: bool) -> set[str]:
        """The other blobs that change with this one."""
        if not keeps_memory:
            self._groups.pop(name, set()).discard(name)
        return self._groups.get(name, set()) - {name}


def free_inputs(steps: Sequence[NetStep]) -> list[str]:
    """What the steps read and do not write, in order of first use."""
    written = {name for step in steps for name in step.outputs}
    return list(dict.fromkeys(name for step in steps for name in step.inputs if name not in written))
