"""The flag for an object store's options."""

import json
from collections.abc import Sequence
from typing import Any

import click


def _parse(_context: click.Context, _flag: click.Parameter, given: Sequence[str]) -> Any:
    options = {}
    for each in given:
        name, equals, value = each.partition("=")
        if not equals:
            raise click.BadParameter("write it as NAME=VALUE.")
        # A key made of digits is still text.
        is_text = "key" in name or "token" in name
        literal = value.lower() in ("true", "false") or (value.isdecimal() and not is_text)
        options[name] = json.loads(value.lower()) if literal else value
    return options or None


STORAGE_FLAG: dict[str, Any] = {
    "metavar": "NAME=VALUE",
    "multiple": True,
    "callback": _parse,
    "help": "An argument for pyarrow's S3, GCS or HDFS file system.",
}
storage_option = click.option("--storage-option", "storage_options", **STORAGE_FLAG)
