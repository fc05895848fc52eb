"""What `tf-ps tables` and `tf-ps cluster` print, in columns."""

from typing import Any

Printed = dict[str, Any] | list[dict[str, Any]]


def as_text(result: Printed) -> str:
    def cell(value: object) -> str:
        if isinstance(value, dict):
            return " ".join(f"{key}:{cell(each)}" for key, each in value.items())
        if isinstance(value, list):
            return " ".join(map(cell, value))
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    lines = (
        result.items() if isinstance(result, dict) else [*result[:1], *(r.values() for r in result)]
    )
    cells = [list(map(cell, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells) or "(none)"
