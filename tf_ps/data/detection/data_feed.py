"""Reads the slot list of a Paddle data-feed description (`.pbtxt`)."""

import math
from functools import cache
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from tf_ps.data.io.byte_stream import naming_errors
from tf_ps.data.io.files import Source

_MAX_BYTES = 16 << 20

_SCHEMA = """
name: "data_feed.proto"
message_type {
  name: "Slot"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "type" number: 2 type: TYPE_STRING }
  field { name: "is_dense" number: 3 type: TYPE_BOOL }
  field { name: "is_used" number: 4 type: TYPE_BOOL }
  field { name: "shape" number: 5 type: TYPE_INT32 label: LABEL_REPEATED }
}
message_type {
  name: "Slots"
  field { name: "slots" number: 1 type: TYPE_MESSAGE type_name: ".Slot" label: LABEL_REPEATED }
}
message_type {
  name: "DataFeed"
  field { name: "multi_slot_desc" number: 1 type: TYPE_MESSAGE type_name: ".Slots" }
}
"""


class Declared(NamedTuple):
    """A slot; `role` and `width` are None where the data must show them."""

    name: str
    role: str | None = None
    width: int | None = None


def read_data_feed(source: Source) -> list[Declared]:
    with naming_errors(source), source.filesystem.open_input_file(source.path) as file:
        text = file.read(min(source.size, _MAX_BYTES))
    try:
        feed = text_format.Parse(
            text.decode("utf-8-sig"), _feed_class()(), allow_unknown_field=True
        )
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise ValueError(f"{source.name} is not a data-feed description: {error!s:.200}") from None
    slots = feed.multi_slot_desc.slots
    if not slots:
        raise ValueError(f"{source.name} lists no slots in `multi_slot_desc`.")
    # Paddle's scripts often switch the slots on at run time, and leave all off in the file.
    all_off = not any(slot.is_used for slot in slots)
    return [_declared(slot, slot.is_used or all_off, source.name) for slot in slots]


def _declared(slot: Any, used: bool, file: str) -> Declared:
    if slot.type not in ("uint64", "int64", "float", "float32") or not slot.name:
        raise ValueError(
            f"{file}: slot {slot.name!r} has the type {slot.type!r}. Each slot needs a name, and "
            'the type "uint64" or "float".'
        )
    if not used:
        return Declared(slot.name, "ignored")
    if "int" in slot.type:
        return Declared(slot.name, "slot")
    if not slot.is_dense:
        return Declared(slot.name, "floats")
    sizes = [size for size in slot.shape if size > 0]
    return Declared(slot.name, "numeric", math.prod(sizes) if sizes else None)


@cache
def _feed_class() -> Any:
    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema], descriptor_pool.DescriptorPool())["DataFeed"]
