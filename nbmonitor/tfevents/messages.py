"""The protobuf messages of event files, with only the fields that we read.

They are built in a pool of their own, so that they clash with no library's and suit any version of
protobuf, which generated code does not. Text is declared as bytes, since it may not be UTF-8.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "[repeated] type name number", numbered as in TensorFlow's .proto files.
_FIELDS = {
    "Event": "double wall_time 1, int64 step 2, Summary summary 5, SessionLog session_log 7",
    "SessionLog": "int32 status 1",
    "Summary": "repeated Value value 1",
    "Value": "bytes tag 1, float simple_value 2, Image image 4, Histogram histo 5, Audio audio 6, "
    "bytes node_name 7, Tensor tensor 8, Metadata metadata 9",
    "Image": "bytes encoded_image_string 4",
    "Audio": "bytes encoded_audio_string 4",
    "Histogram": "double min 1, double max 2, double num 3, double sum 4, double sum_squares 5, "
    "repeated double bucket_limit 6, repeated double bucket 7",
    "Metadata": "PluginData plugin_data 1",
    "PluginData": "bytes plugin_name 1, bytes content 2",
    "Tensor": "int32 dtype 1, Shape tensor_shape 2, bytes tensor_content 4, "
    "repeated float float_val 5, repeated double double_val 6, repeated int32 int_val 7, "
    "repeated bytes string_val 8, repeated float scomplex_val 9, repeated int64 int64_val 10, "
    "repeated bool bool_val 11, repeated double dcomplex_val 12, repeated int32 half_val 13, "
    "repeated uint32 uint32_val 16, repeated uint64 uint64_val 17",
    "Shape": "repeated Dim dim 2",
    "Dim": "int64 size 1",
    "HParamsData": "SessionStart session_start_info 3",
    "SessionStart": "repeated HParam hparams 1",
    "HParam": "bytes key 1, Setting value 2",
    "Setting": "double number_value 2, bytes string_value 3, bool bool_value 4",
    # Events once more, for `columns.py`. Floats are their bits here.
    "Columns": "repeated fixed64 wall_time 1, repeated int64 step 2, SummaryColumns summary 5",
    "SummaryColumns": "ValueColumns value 1",
    "ValueColumns": "repeated bytes tag 1, repeated fixed32 simple_value 2, TensorColumns tensor 8",
    "TensorColumns": "repeated int32 dtype 1, repeated bytes tensor_content 4, "
    "repeated fixed32 float_val 5, repeated fixed64 double_val 6",
}


def _build() -> descriptor_pool.DescriptorPool:
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="events.proto", syntax="proto2")
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for *repeated, kind, field_name, number in map(str.split, fields.split(",")):
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in _FIELDS:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = _build()
Event: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Event"))
HParamsData: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("HParamsData"))
Columns: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Columns"))


def text(data: bytes) -> str:
    """A field that should be UTF-8."""
    return data.decode(errors="backslashreplace")
