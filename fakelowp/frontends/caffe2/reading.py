"""A NetDef from a file, binary or text, or from whatever object a user holds."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from fakelowp.errors import Error, unknown
from fakelowp.files import decode_text, read_bytes
from fakelowp.frontends.caffe2.schema import MESSAGES, NetDef, OperatorDef

MAX_BINARY_BYTES = 2**31 - 1  # protobuf's own limit
MAX_TEXT_BYTES = 256 * 2**20

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_UNKNOWN_FIELD = re.compile(r'(\d+):\d+ : Message type "caffe2\.(\w+)" has no field named "(\w+)"')


def read_net(path: str | PathLike[str]) -> NetDef:
    return parse_net(read_bytes(Path(path), MAX_BINARY_BYTES), str(path))


def parse_net(data: bytes, where: str) -> NetDef:
    try:
        binary = NetDef.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        binary = None
    # Text can happen to parse as unknown binary fields, but not as operators.
    if binary is None or not any(op.type for op in binary.op):
        if not _CONTROL_CHARACTER.search(decode_text(data[:4096])):
            return _parse_text(data, where)
        if binary is None or binary.op or not binary.HasField("name"):
            raise Error(f"{where} is not a Caffe2 net, or is damaged or cut short")
    return _checked(binary, where)


def as_net(given: Any) -> NetDef:
    """Our NetDef from a path, bytes, a core.Net, or a NetDef of ours or of another package."""
    if isinstance(given, str | PathLike):
        return read_net(given)
    if isinstance(given, bytes):
        return parse_net(given, "the net")
    return _as_message(given.Proto() if hasattr(given, "Proto") else given, NetDef)


def as_operator(given: Any) -> OperatorDef:
    return _as_message(given, OperatorDef)


def _as_message(given: Any, kind: Any) -> Any:
    if isinstance(given, kind):
        return given
    wanted = kind.DESCRIPTOR.name
    if getattr(getattr(given, "DESCRIPTOR", None), "name", "") == wanted:
        given = given.SerializeToString()
    if not isinstance(given, bytes):
        raise Error(f"expected a Caffe2 {wanted}, not {type(given).__name__}")
    try:
        return kind.FromString(given)
    except DecodeError:
        raise Error(f"these bytes are not a Caffe2 {wanted}") from None


def _parse_text(data: bytes, where: str) -> NetDef:
    if len(data) > MAX_TEXT_BYTES:
        raise Error(f"{where} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB for a text net")
    try:
        return text_format.Parse(decode_text(data), NetDef())
    except (text_format.Error, ValueError, RecursionError) as error:
        if (found := _UNKNOWN_FIELD.match(str(error))) and found[2] in MESSAGES:
            fields = MESSAGES[found[2]].DESCRIPTOR.fields_by_name
            raise unknown("field", found[3], fields, f"line {found[1]} of {where}") from None
        raise Error(f"{where} is not a valid Caffe2 text net: {error!s:.200}") from None


def _checked(net: NetDef, where: str) -> NetDef:
    """Protobuf hands back bytes in place of a name that is not UTF-8."""
    names = [net.name, *net.external_input, *net.external_output]
    for op in net.op:
        names += [op.type, op.name, op.engine, *op.input, *op.output, *(argument.name for argument in op.arg)]
    if not all(isinstance(name, str) for name in names):
        raise Error(f"{where} is damaged: one of its names is not UTF-8")
    return net
