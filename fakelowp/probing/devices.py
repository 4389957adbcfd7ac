"""Whatever is probed, seen as a function that multiplies two matrices."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fakelowp.backends import Backend
from fakelowp.checking.programs import Compiled, require_support
from fakelowp.errors import Error
from fakelowp.float_flags import default_flags, process_flags
from fakelowp.frontends.feeds import as_array
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.model import single_node
from fakelowp.records import Role, record_of
from fakelowp.strategies.sketch import probes

FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Multiplier:
    """`dtype` is the type that the operands must have."""

    multiply: Callable[[np.ndarray, np.ndarray], Any]
    dtype: np.dtype = FLOAT32

    @np.errstate(all="ignore")
    def given(self, values: np.ndarray) -> np.ndarray:
        """The values that the device receives in place of these."""
        return values.astype(self.dtype).astype(np.float32)

    @np.errstate(all="ignore")
    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        shapes = f"matrices of shapes {list(a.shape)} and {list(b.shape)}"
        try:
            # Copies, in case the function works in place.
            operands = a.astype(self.dtype, order="C"), b.astype(self.dtype, order="C")
            with process_flags:
                returned = self.multiply(*operands)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise Error(f"the function raised {type(error).__name__} on {shapes}: {error}") from error
        product = as_array(returned, "the product")
        if product.shape != (len(a), b.shape[1]):
            raise Error(f"the product of {shapes} cannot have the shape {list(product.shape)}")
        return product.astype(np.float32)


def operator_graph(operator: str, feeds: Tensors, **attributes: Any) -> Graph:
    """One operator with the output `y`. A reduction takes the last axis."""
    if record_of(operator).role(1) is not Role.INDEX:
        return single_node(operator, feeds, **attributes)
    axes = {"axes": np.array([-1], np.int64)}
    return with_constants(single_node(operator, feeds | axes, **attributes), axes)


def with_constants(graph: Graph, constants: Tensors) -> Graph:
    inputs = {name: type for name, type in graph.inputs.items() if name not in constants}
    return replace(graph, inputs=inputs, constants={**graph.constants, **constants})


def compiled(backend: Backend, graph: Graph) -> Compiled:
    require_support(backend, graph)
    return Compiled(backend, graph)


def device_of(backend: Backend, dtype: np.dtype, operator: str) -> Multiplier:
    """One operator, on the feeds that make it multiply matrices."""
    programs: dict[tuple[int, ...], Compiled] = {}
    as_product: Any = probes.all[operator].as_product

    @default_flags
    def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        feeds = {name: x.astype(dtype, order="C") for name, x in as_product(a, b).items()}
        shape = (*a.shape, b.shape[1])
        if shape not in programs:
            programs[shape] = compiled(backend, operator_graph(operator, feeds))
        y = programs[shape](feeds)["y"]
        return y.reshape(len(a), -1) if y.ndim > 2 else y

    return Multiplier(multiply, dtype)
