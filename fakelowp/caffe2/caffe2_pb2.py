"""caffe2.proto.caffe2_pb2: the messages, and each device type as both `PROTO_CPU` and `CPU`."""

from fakelowp.frontends.caffe2.schema import DESCRIPTOR, MESSAGES

globals().update(MESSAGES)
for _device in DESCRIPTOR.enum_types_by_name["DeviceTypeProto"].values:
    globals().update(dict.fromkeys((_device.name, _device.name.removeprefix("PROTO_")), _device.number))
