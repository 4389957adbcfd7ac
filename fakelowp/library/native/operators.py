"""A C operator's functions, as the Python functions that `register_operator` takes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fakelowp.errors import BackendFailure
from fakelowp.graph.custom import Types
from fakelowp.library.devices import type_of
from fakelowp.library.native import abi
from fakelowp.library.operator import Call


def operator_arguments(definition: abi.COperator) -> dict[str, Any]:
    """Copies the definition, which may not outlive the call that passed it."""
    own = abi.COperator.from_buffer_copy(definition)
    return {
        **{name: abi.text_of(getattr(own, name)) for name in ("name", "dtypes", "attributes", "baseline")},
        "inputs": None if own.num_inputs == abi.ANY else own.num_inputs,
        "outputs": own.num_outputs,
        "infer": partial(_infer, own.infer, own.num_outputs) if own.infer else None,
        **_kernel(own.cpu),
        "cuda": _kernel(own.cuda),
    }


def _kernel(kernel: abi.CKernel) -> dict[str, Any]:
    return {
        "forward": partial(_forward, kernel.forward) if kernel.forward else None,
        "backward": partial(_backward, kernel.backward) if kernel.backward else None,
        "create": partial(_create, kernel.create) if kernel.create else None,
        "destroy": kernel.destroy or None,
    }


def _infer(function: Any, count: int, call: Call) -> list[tuple[Any, list[int]]]:
    first = next(filter(None, call.inputs), None)
    native = abi.CCall(abi.describe_attributes(call.attributes), len(call.inputs), count)
    native.inputs = abi.array_of(abi.CTensor, [abi.describe_type(type) for type in call.inputs])
    native.outputs = outputs = abi.array_of(abi.CTensor, [abi.describe_type(first) for _ in range(count)])
    abi.invoke(function, native)
    for position, each in enumerate(outputs):
        if (each.code, each.bits) not in abi.DTYPES or not 0 <= each.ndim <= abi.MAX_RANK:
            raise BackendFailure(f"it left output {position} without a valid dtype and rank")
    return [(abi.DTYPES[each.code, each.bits], each.shape[: each.ndim]) for each in outputs]


def _create(function: Any, call: Call) -> int | None:
    native = _native_call(call)
    abi.invoke(function, native)
    return native.state


def _forward(function: Any, call: Call) -> list[Any]:
    return _fill(function, _native_call(call), "outputs", call.output_types, call)


def _backward(function: Any, call: Call) -> list[Any]:
    native = _native_call(call)
    native.outputs = _tensors(call.outputs, call)
    native.output_gradients = _tensors(call.output_gradients, call)
    types = [None if tensor is None else type_of(tensor) for tensor in call.inputs]
    return _fill(function, native, "input_gradients", types, call)


def _fill(function: Any, native: abi.CCall, field: str, types: Types, call: Call) -> list[Any]:
    results = [call.device.allocate(type) if type else None for type in types]
    setattr(native, field, _tensors(results, call))
    abi.invoke(function, native)
    for position, tensor in enumerate(results):
        if tensor is not None and call.device.is_overrun(tensor):
            raise BackendFailure(f"it wrote past the end of {field}[{position}]")
    return results


def _native_call(call: Call) -> abi.CCall:
    return abi.CCall(
        attributes=abi.describe_attributes(call.attributes),
        num_inputs=len(call.inputs),
        num_outputs=len(call.output_types),
        inputs=_tensors(call.inputs, call),
        state=call.state,
        stream=call.device.stream(),
        random=call.seed,
    )


def _tensors(tensors: Sequence[Any], call: Call) -> Any:
    return abi.array_of(abi.CTensor, [abi.describe(tensor, call.device) for tensor in tensors])
