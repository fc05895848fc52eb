"""Keeps TensorFlow's own words from burying a command's."""

import gc
import importlib
import os
import sys
import tempfile

import click

from tf_ps.errors import TableError


def import_tensorflow(devices: bool = True) -> None:
    """Imports it without its start-up messages, unless TF_CPP_MIN_LOG_LEVEL asks for them.

    Without `devices` they are not set up, which leaves that to a strategy.
    """
    quiet = "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Some are written before that variable is read.
    real_stderr, is_first = os.dup(2), "tensorflow" not in sys.modules
    with tempfile.TemporaryFile() as held:
        try:
            if quiet:
                os.dup2(held.fileno(), 2)
            config = importlib.import_module("tensorflow").config
            (config.list_logical_devices if devices else config.list_physical_devices)()
            importlib.import_module("tf_ps.ops")
        except ImportError as error:
            raise click.ClickException(f"This command needs TensorFlow: {error}") from None
        finally:
            os.dup2(real_stderr, 2)
            os.close(real_stderr)
    if is_first:
        gc.freeze()  # collections would walk its objects again and again, and for a second at exit


def message_of(error: Exception) -> str | None:
    """What to tell the user, or None if the error is a fault of tf_ps's."""
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow and isinstance(error, tensorflow.errors.OpError):
        from tf_ps.data import error_message
        from tf_ps.graph.errors import last_message

        return error_message(error) or last_message(error)
    return (
        str(error)
        if isinstance(error, ValueError | OSError | TableError | FloatingPointError)
        else None
    )
