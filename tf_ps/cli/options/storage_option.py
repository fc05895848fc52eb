"""The flag for an object store's options."""

from collections.abc import Sequence
from typing import Any

import click

# By name, since a key, a user or an account may be all digits and still be text.
_WHOLE = ("port", "replication", "buffer_size", "default_block_size", "load_frequency")
_SECONDS = ("request_timeout", "connect_timeout")


def _typed(name: str, value: str) -> Any:
    if name not in _WHOLE + _SECONDS:
        return {"true": True, "false": False}.get(value.lower(), value)
    try:
        return int(value) if name in _WHOLE else float(value)
    except ValueError:
        raise click.BadParameter(f"{name} must be a number, but is {value!r}.") from None


def _parse(_context: click.Context, _flag: click.Parameter, given: Sequence[str]) -> Any:
    options = {}
    for each in given:
        name, equals, value = each.partition("=")
        if not equals:
            raise click.BadParameter("write it as NAME=VALUE.")
        options[name] = _typed(name, value)
    return options or None


STORAGE_FLAG: dict[str, Any] = {
    "metavar": "NAME=VALUE",
    "multiple": True,
    "callback": _parse,
    "help": "An argument for pyarrow's S3, GCS or HDFS file system.",
}
storage_option = click.option("--storage-option", "storage_options", **STORAGE_FLAG)
