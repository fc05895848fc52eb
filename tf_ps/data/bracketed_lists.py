"""Lists as Python, NumPy, JSON and Spark write them into a cell: [12, 65], ['a' 'b'] or [].

The reader and an export run the same RE2 patterns, one in pyarrow and the other in TensorFlow.
Stored keys depend on them.
"""

import re

BETWEEN = "\x1f"


def rewrites(separator: str) -> tuple[tuple[str, str], ...]:
    """Patterns and replacements that leave just the values, with `BETWEEN` between them."""
    mark = r"\s" if separator == " " else re.escape(separator)
    end = rf"(?:\s*{mark}\s*|\s*$)"
    quoted = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""
    return (
        (r"(?s)^\s*\[\s*(.*?)\s*\]\s*$", r"\1"),
        (r"np\.\w+\(([^()]*)\)", r"\1"),
        (rf"(?:{quoted}|None|null|nan|([^{mark}]+)){end}", rf"\1\2\3{BETWEEN}"),
        (rf"{BETWEEN}$", ""),
        (r"""\\(['"\\])""", r"\1"),
    )
