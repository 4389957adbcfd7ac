"""Caffe2's protobuf messages, compatible on the wire and in text format.

They are built at import, so nothing needs protoc, and in a pool of their own, so that a process may
also load another package's caffe2.proto.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

# A field is `name:type=number`. Before the type, `*` is repeated, `**` packed and `!` required.
_MESSAGES = {
    "TensorProto": """dims:*int64=1 data_type:TensorProto.DataType=2=FLOAT data_format:uint32=15=0
        float_data:**float=3 int32_data:**int32=4 byte_data:bytes=5 string_data:*bytes=6
        double_data:**double=9 int64_data:**int64=10 raw_data:bytes=13 name:string=7
        device_detail:DeviceOption=8 segment:TensorProto.Segment=11""",
    "TensorProto.Segment": "begin:!int64=1 end:!int64=2",
    "QTensorProto": """dims:*int64=1 precision:!int32=2 scale:!double=3 bias:!double=4 is_signed:!bool=5
        data:**int32=6 name:string=7 data_type:TensorProto.DataType=8=INT32 scales:*double=9
        biases:*double=10 axis:int32=11 is_multiparam:bool=12=false""",
    "TensorProtos": "protos:*TensorProto=1",
    "TensorShape": """dims:*int64=1 data_type:TensorProto.DataType=2=FLOAT unknown_dims:*int32=3
        unknown_shape:bool=4=false name:string=5""",
    "TensorShapes": "shapes:*TensorShape=1",
    "TensorBoundShape": """shape:TensorShape=1 dim_type:*TensorBoundShape.DimType=2 name:string=3
        shape_is_final:bool=4""",
    "TensorBoundShapes": "shapes:*TensorBoundShape=1 max_batch_size:int64=2 max_feature_len:int64=3",
    "Argument": """name:string=1 f:float=2 i:int64=3 s:bytes=4 t:TensorProto=10 n:NetDef=8 floats:*float=5
        ints:*int64=6 strings:*bytes=7 tensors:*TensorProto=11 nets:*NetDef=9 qtensors:*QTensorProto=12""",
    "DeviceOption": """device_type:int32=1=0 device_id:int32=2 random_seed:uint32=3 node_name:string=4
        numa_node_id:int32=5 extra_info:*string=6""",
    "OperatorDef": """input:*string=1 output:*string=2 name:string=3 type:string=4 arg:*Argument=5
        device_option:DeviceOption=6 engine:string=7 control_input:*string=8 is_gradient_op:bool=9=false
        debug_info:string=10 domain:string=11 op_version:int64=12""",
    "MapFieldEntry": "key:!string=1 val:!string=2",
    "BackendOptions": "backend_name:!string=1 option:*MapFieldEntry=2",
    "PartitionInfo": """name:!string=1 device_id:*int32=2 extra_info:string=3
        backend_options:*BackendOptions=4""",
    "NetDef": """name:string=1 op:*OperatorDef=2 type:string=3 num_workers:int32=4
        device_option:DeviceOption=5 arg:*Argument=6 external_input:*string=7 external_output:*string=8
        partition_info:*PartitionInfo=9""",
}

# The names by number; `-` is a number that is not used.
_ENUMS = {
    "TensorProto.DataType": """UNDEFINED FLOAT INT32 BYTE STRING BOOL UINT8 INT8 UINT16 INT16 INT64 - FLOAT16
        DOUBLE ZERO_COLLISION_HASH REBATCHING_BUFFER""",
    "TensorProto.SerializationFormat": "FMT_PROTOBUF FMT_BFLOAT16",
    "DeviceTypeProto": """PROTO_CPU PROTO_CUDA PROTO_MKLDNN PROTO_OPENGL PROTO_OPENCL PROTO_IDEEP PROTO_HIP
        PROTO_FPGA PROTO_ORT PROTO_XLA PROTO_MLC PROTO_COMPILE_TIME_MAX_DEVICE_TYPES""",
    "TensorBoundShape.DimType": """UNKNOWN CONSTANT BATCH BATCH_OF_FEATURE_MAX BATCH_OF_FEATURE_MAX_DEFAULT
        FEATURE_MAX FEATURE_MAX_DEFAULT""",
}


def _describe_field(text: str) -> Any:
    name, rest = text.split(":")
    marked, number, *default = rest.split("=")
    kind = marked.lstrip("*!")
    labels = {"*": _Field.LABEL_REPEATED, "!": _Field.LABEL_REQUIRED}
    field = _Field(name=name, number=int(number), label=labels.get(marked[0], _Field.LABEL_OPTIONAL))
    if kind.islower():
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE
        field.type_name = f".caffe2.{kind}"
    if marked.startswith("**"):
        field.options.packed = True
    if default:
        field.default_value = default[0]
    return field


def _describe_file() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe2/proto/caffe2.proto", package="caffe2")
    described: dict[str, Any] = {}
    for path, fields in _MESSAGES.items():
        parent, _, name = path.rpartition(".")
        siblings = described[parent].nested_type if parent else file.message_type
        described[path] = siblings.add(name=name, field=list(map(_describe_field, fields.split())))
    for path, words in _ENUMS.items():
        parent, _, name = path.rpartition(".")
        values = [{"name": word, "number": i} for i, word in enumerate(words.split()) if word != "-"]
        described.get(parent, file).enum_type.add(name=name, value=values)
    return file


_POOL = descriptor_pool.DescriptorPool()
DESCRIPTOR = _POOL.AddSerializedFile(_describe_file().SerializeToString())

MESSAGES: dict[str, Any] = {
    name: message_factory.GetMessageClass(message)
    for name, message in DESCRIPTOR.message_types_by_name.items()
}
for _class in MESSAGES.values():
    _class.__module__ = __name__  # so that multiprocessing can send them
globals().update(MESSAGES)


def _set_argument_field(argument: Any, name: str, value: Any) -> None:
    """Old code writes `argument.i = True`, which protobuf 7 refuses."""
    is_truth = name == "i" and isinstance(value, bool | np.bool_)
    super(MESSAGES["Argument"], argument).__setattr__(name, int(value) if is_truth else value)


MESSAGES["Argument"].__setattr__ = _set_argument_field

if TYPE_CHECKING:  # the classes exist only at run time

    class Argument(Any): ...

    class NetDef(Any): ...

    class OperatorDef(Any): ...

    TensorProto: Any
