"""Writing and reading the arguments of an operator or a net."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.frontends.caffe2.schema import Argument, NetDef, OperatorDef, TensorProto

# The Python types that each field takes, alone or as a list. Narrower types come first.
_FIELDS: tuple[tuple[Any, str, str], ...] = (
    (Integral, "i", "ints"),
    (Real, "f", "floats"),
    (str | bytes, "s", "strings"),
    (NetDef, "n", "nets"),
    (TensorProto, "t", "tensors"),
)
# Real arguments that an operator may have no use for.
_NOT_MISSPELT = {"X_scale", "X_zero_point", "trans_a", "trans_b"}


def make_argument(name: str, value: Any) -> Argument:
    """An Argument from a number, text, a net, or an array or sequence of one of those."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        is_float = value.dtype.kind == "f"
        flat = (value if is_float else value.astype(np.int64)).ravel().tolist()
        return Argument(name=name, **{"floats" if is_float else "ints": flat})
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    items = list(map(_plain, value if is_list else [value]))
    for kind, one, many in _FIELDS:
        if all(isinstance(item, kind) for item in items):
            try:
                return Argument(name=name, **({many: items} if is_list else {one: items[0]}))
            except ValueError as error:
                raise Error(f"the argument {name!r} cannot be stored: {error}") from None
    raise Error(
        f"the argument {name!r} must be a number, text, a net or a list of one kind, not {value!r:.60}"
    )


def _plain(item: Any) -> Any:
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, bool):
        return int(item)
    return item.encode() if isinstance(item, str) else item


def make_operator(
    op_type: str, inputs: Iterable[str], outputs: Iterable[str], /, **arguments: Any
) -> OperatorDef:
    """Arguments that are None are left out."""
    given = [make_argument(name, value) for name, value in arguments.items() if value is not None]
    return OperatorDef(type=op_type, input=list(inputs), output=list(outputs), arg=given)


class Arguments:
    """Typed access. As in Caffe2, an argument that nobody asks for is ignored."""

    def __init__(self, holder: OperatorDef | NetDef) -> None:
        self._by_name = {argument.name: argument for argument in holder.arg}
        self._asked: set[str] = set()

    def __contains__(self, name: str) -> bool:
        self._asked.add(name)
        return name in self._by_name

    def refuse_misspellings(self) -> None:
        """Refuses an argument that nobody asked for, if it is very like one that was missed."""
        missed = self._asked - self._by_name.keys()
        for name in sorted(self._by_name.keys() - self._asked - _NOT_MISSPELT):
            if get_close_matches(name.lower(), map(str.lower, missed), cutoff=0.82):
                raise unknown("argument", name, missed)

    def _field(self, name: str, kind: str, *fields: str) -> Any:
        """The first of `fields` that is set; None if the argument is absent or holds nothing."""
        filled = (
            {field.name: value for field, value in self._by_name[name].ListFields()} if name in self else {}
        )
        for field in fields:
            if field in filled:
                return filled[field]
        if filled.keys() - {"name"}:
            raise Error(f"the argument {name!r} must be {kind}")
        return None

    def integer(self, name: str, default: int) -> int:
        value = self._field(name, "a whole number", "i")
        return default if value is None else value

    def number(self, name: str, default: float) -> float:
        """A float32 value."""
        value = self._field(name, "a number", "f", "i")
        return float(np.float32(default if value is None else value))

    def data(self, name: str) -> bytes:
        value = self._field(name, "text", "s", "strings") or b""
        return value if isinstance(value, bytes) else b"".join(value)

    def text(self, name: str, default: str) -> str:
        return self.data(name).decode(errors="replace") or default

    def texts(self, name: str) -> list[str]:
        return [
            each.decode(errors="replace") for each in self._field(name, "a list of texts", "strings") or ()
        ]

    def integers(self, name: str) -> tuple[int, ...]:
        value = self._field(name, "a list of whole numbers", "ints", "i")
        return (value,) if isinstance(value, int) else tuple(value or ())

    def numbers(self, name: str, dtype: np.dtype) -> np.ndarray:
        if dtype.kind != "f":
            return np.array(self.integers(name), np.int64).astype(dtype)
        values = self._field(name, "a list of numbers", "floats", "ints") or ()
        with np.errstate(over="ignore"):
            return np.fromiter(values, dtype, len(values))

    def tensors(self, name: str) -> list[TensorProto]:
        return list(self._field(name, "a list of tensors", "tensors", "qtensors") or ())

    def as_attributes(self) -> dict[str, Any]:
        """Every argument that is a number, text or a list of those, as a node holds it."""

        def plain(value: Any) -> Any:
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        attributes: dict[str, Any] = {}
        for name in self._by_name:
            value = self._field(name, "numbers or text", "f", "i", "s", "floats", "ints", "strings")
            is_single = isinstance(value, int | float | bytes)
            attributes[name] = plain(value) if is_single else tuple(map(plain, value or ()))
        return attributes
