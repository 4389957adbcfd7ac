"""caffe2.python.onnx.onnxifi: hands the operators that a backend supports to Onnxifi operators."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from fakelowp.backends.protocol import abilities_of
from fakelowp.caffe2 import workspace
from fakelowp.caffe2.offloading.backend import chosen_backend
from fakelowp.caffe2.offloading.debugging import keep_passes
from fakelowp.caffe2.offloading.hints import read_hints
from fakelowp.caffe2.offloading.merging import merge_float_inputs
from fakelowp.caffe2.offloading.planning import Offloading
from fakelowp.caffe2.running import enforcing
from fakelowp.deadlines import outside_deadline
from fakelowp.errors import Error, unknown
from fakelowp.float_flags import default_flags
from fakelowp.frontends.caffe2.arguments import Arguments, make_argument, make_operator
from fakelowp.frontends.caffe2.nets import final_results
from fakelowp.frontends.caffe2.operators import check, results
from fakelowp.frontends.caffe2.reading import as_net
from fakelowp.frontends.caffe2.schema import NetDef, OperatorDef
from fakelowp.frontends.caffe2.steps import NetStep, free_inputs, single_assignment

__all__ = ["onnxifi_caffe2_net"]


@outside_deadline
@enforcing()
@default_flags
def onnxifi_caffe2_net(
    pred_net: Any,
    input_shapes: Any,
    max_batch_size: int = 1,
    max_seq_size: int = 1,
    debug: bool = False,
    use_onnx: bool = True,
    merge_fp32_inputs_into_fp16: bool = False,
    adjust_batch: bool = True,
    block_list: Iterable[int] | None = None,
    weight_names: Iterable[object] | None = None,
    net_ssa_rewritten: bool = False,
    timeout: int = 0,
) -> NetDef:
    """A net that computes the same blobs, with each supported wave of operators as one Onnxifi operator.

    docs/caffe2.md describes the arguments.
    """
    net = as_net(pred_net)
    batch, sequence = int(max_batch_size), int(max_seq_size)
    if min(batch - 1, sequence, timeout) < 0:
        raise Error("max_batch_size must be positive, and max_seq_size and timeout not negative")
    original, _ = single_assignment(net.op)
    for step in original:
        check(step)
    outputs = list(net.external_output) or final_results(original)
    steps, latest = single_assignment(net.op, None if net_ssa_rewritten else outputs)
    blocked = set(block_list or ())
    for position in blocked - set(range(len(steps))):
        raise Error(f"block_list has the position {position}, but the net has {len(steps)} operators")

    reads = free_inputs(steps)
    present = {name: blob for name in reads if (blob := workspace.current().blobs.get(name)) is not None}
    hints = read_hints(input_shapes, batch, ignored=present)
    weights = set(present if weight_names is None else map(str, weight_names))
    for name in weights.intersection(reads) - present.keys() - hints.keys():
        raise unknown("weight", name, workspace.Blobs())
    passes = {"given": _as_written(steps), "single_assignment": steps}
    if merge_fp32_inputs_into_fp16:
        steps, native = merge_float_inputs(steps, present, hints, weights, batch)
        blocked.update(native)
        passes["merged_inputs"] = steps

    wanted = [latest.get(name, name) for name in outputs]
    plan = Offloading(steps, wanted, present, hints, weights, (batch, sequence))
    backend = chosen_backend()
    parts = plan.split(backend, blocked)
    settings = {
        "use_onnx": use_onnx,
        "adjust_output_batch": adjust_batch,
        "max_batch_size": batch,
        "max_seq_size": sequence,
        "timeout": timeout,
        "backend_id": 0,
    }
    ops: list[OperatorDef] = []
    is_library = bool(abilities_of(backend).compile_net)
    for part in parts:
        ops += (
            [_offloaded(plan, part.nodes, settings, is_library)] if part.taken else map(_numbered, part.nodes)
        )
    for name, last in dict(zip(outputs, wanted, strict=True)).items():
        if last != name and any(last in op.output for op in ops):
            _restore_name(ops, last, name)
    result = NetDef(name=f"{net.name}_opt", op=ops, arg=net.arg, external_output=outputs)
    final, _ = single_assignment(ops)
    result.external_input.extend(free_inputs(final))
    if debug:
        keep_passes(
            net.name, passes | {"partitioned": _as_written(final)}, plan.graphs(parts, backend), backend
        )
    return result


def _as_written(steps: list[NetStep]) -> list[NetStep]:
    return [NetStep(step.op, step.position, tuple(step.op.input), tuple(step.op.output)) for step in steps]


def _restore_name(ops: list[OperatorDef], last: str, name: str) -> None:
    """An output that overwrites an input gets its name back, once every reader of that input has run."""
    start = next(position for position, op in enumerate(ops) if last in op.output)
    if any(name in op.input for op in ops[start + 1 :]):
        ops.append(make_operator("Copy", [last], [name]))
        return
    for blobs in (blobs for op in ops[start:] for blobs in (op.input, op.output)):
        blobs[:] = [name if blob == last else blob for blob in blobs]


def _numbered(step: NetStep) -> OperatorDef:
    op = step.renamed()
    if "net_pos" not in Arguments(op):
        op.arg.append(make_argument("net_pos", step.position))
    return op


def _offloaded(
    plan: Offloading, steps: tuple[NetStep, ...], settings: dict[str, Any], is_library: bool
) -> OperatorDef:
    reads = sorted(free_inputs(steps))
    inputs = [name for name in reads if name not in plan.weights]
    weights = [name for name in reads if name in plan.weights]
    inside = Counter(name for step in steps for name in step.inputs)
    outputs = [
        name
        for step in steps
        for name in step.outputs
        if plan.reads[name] > inside[name]
        or (name in results(step) and (name in plan.outputs or not plan.reads[name]))
        or (name in plan.outputs and not is_library)
    ]
    inner = NetDef(op=map(_numbered, steps), external_input=reads, external_output=outputs)
    inner.arg.extend([*plan.shape_arguments("input", reads), make_argument("initializers", weights)])
    op = make_operator(
        "Onnxifi",
        inputs,
        outputs,
        onnx_model=inner.SerializeToString(),
        initializers=weights,
        input_names=inputs,
        output_names=outputs,
        **settings,
    )
    op.arg.extend(plan.shape_arguments("output", outputs))
    return op
