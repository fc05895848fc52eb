"""JSON in and out. Integers keep all their digits."""

from typing import Any

import pydantic_core

from tf_ps.serving.server.query import Refusal


def parse(body: bytes) -> dict[str, Any]:
    try:
        fields = pydantic_core.from_json(body, cache_strings="keys")
    except ValueError as error:
        raise Refusal(f"The body is not valid JSON, or is nested too deeply: {error}.") from None
    if type(fields) is not dict:
        raise Refusal("The body must be a JSON object.")
    return fields


def write(fields: Any) -> bytes:
    try:
        return pydantic_core.to_json(fields)
    except ValueError:
        raise Refusal("An output is not UTF-8. Ask for it as a binary tensor.") from None
