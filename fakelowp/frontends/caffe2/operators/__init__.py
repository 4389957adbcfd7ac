"""Every Caffe2 operator that we know, and its translation to nodes."""

from collections.abc import Sequence

from fakelowp.errors import Error, Unsupported, unknown
from fakelowp.frontends.caffe2.arguments import Arguments
from fakelowp.frontends.caffe2.draft import Draft, Site, Translator
from fakelowp.frontends.caffe2.operators import (
    elementwise,
    embeddings,
    fills,
    normalisation,
    products,
    quantised,
    reductions,
    shapes,
    windows,
)
from fakelowp.frontends.caffe2.operators.fakes import FAKES, check_fake, pin_of
from fakelowp.frontends.caffe2.steps import NetStep
from fakelowp.graph import Node
from fakelowp.graph.custom import CUSTOM_OPERATORS, DOMAIN

FAMILIES = (elementwise, reductions, products, windows, normalisation, quantised, embeddings, shapes, fills)
PLAIN: dict[str, Translator] = {name: each for family in FAMILIES for name, each in family.OPERATORS.items()}
OPERATORS = PLAIN | {name: (PLAIN | quantised.FUSED)[fake.twin] for name, fake in FAKES.items()}


class Training(Unsupported):
    """Asks for gradients. A test that does is skipped."""


def known_types() -> list[str]:
    return [*OPERATORS, *CUSTOM_OPERATORS]


def unknown_operator(op_type: str) -> Error:
    if op_type.endswith("Gradient"):
        return Training(f"{op_type} computes gradients, and fakelowp's Caffe2 operators are for inference")
    return unknown("Caffe2 operator", op_type, known_types(), otherwise="; docs/caffe2.md lists them all")


def is_custom(op_type: str) -> bool:
    return op_type not in OPERATORS and op_type in CUSTOM_OPERATORS


def check(step: NetStep) -> None:
    """Refuses an unknown operator, or one with the wrong number of blobs."""
    if is_custom(step.op.type):
        return
    if step.op.type not in OPERATORS:
        raise unknown_operator(step.op.type)
    operator = OPERATORS[step.op.type]
    for kind, names, wanted in (
        ("inputs", step.inputs, operator.inputs),
        ("outputs", step.outputs, operator.outputs),
    ):
        least = sum(not role.endswith("?") for role in wanted)
        is_open = any(role.endswith("...") for role in wanted)
        if len(names) < least or (len(names) > len(wanted) and not is_open):
            raise Error(f"{step} has {len(names)} {kind}, but the operator is {operator.signature}")
        if "" in names:
            raise Error(f"{step} has a blob without a name")


def translate(draft: Draft, step: NetStep) -> None:
    """Adds the nodes and constants of one operator."""
    check(step)
    op_type = step.op.type
    draft.names.update(step.outputs)
    try:
        if is_custom(op_type):
            attributes = Arguments(step.op).as_attributes()
            draft.nodes.append(Node(op_type, step.inputs, step.outputs, attributes, step.op.name, DOMAIN))
            return
        site = Site(draft, step)
        if op_type in FAKES:
            check_fake(site)
            site.pinned = pin_of(op_type, [draft.known_shape(name) for name in step.inputs])
        OPERATORS[op_type].translate(site)
        if draft.refuses_misspellings:
            site.arguments.refuse_misspellings()
    except Error as error:
        error.args = (f"{step}: {error}",)
        raise
    except (ValueError, OverflowError, MemoryError) as error:
        raise Error(f"{step}: {error}") from error


def roles(step: NetStep) -> dict[str, str]:
    """What the operator's signature calls each of a step's inputs."""
    names = OPERATORS[step.op.type].inputs if step.op.type in OPERATORS else []
    return {blob: name.rstrip("?.") for blob, name in zip(step.inputs, names, strict=False)}


def input_roles(steps: Sequence[NetStep]) -> dict[str, str]:
    """What each blob is to the first operator that reads it."""
    return {name: role for step in reversed(steps) for name, role in roles(step).items()}


def results(step: NetStep) -> tuple[str, ...]:
    """A step's outputs without the by-products, such as Concat's sizes and LayerNorm's statistics."""
    names = OPERATORS[step.op.type].outputs if step.op.type in OPERATORS else []
    return step.outputs[:1] if any(name.startswith("_") for name in names) else step.outputs
