"""The flag for an object store's options."""

import click

from tf_ps.cli.data_options import _READING_FLAGS

storage_option = click.option(
    "--storage-option", "storage_options", **_READING_FLAGS["--storage-option"]
)
