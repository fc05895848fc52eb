"""JSON from outside the process, within stated limits."""

import json
from typing import Any

MAX_BYTES, MAX_DEPTH = 64 << 20, 200


def parse_json(text: bytes | str) -> Any:
    """`json.loads` that raises only ValueError, and gives nothing too deep to recurse over."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    too_deep = ValueError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return value
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    raise too_deep
