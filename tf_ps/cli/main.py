"""The entry point. Commands import what is slow only when they run, so that --help is quick."""

import logging
import os
import signal
import sys
import warnings

import click

import tf_ps
from tf_ps.cli import (
    cluster,
    demo,
    evaluate,
    follow,
    inspect,
    launch,
    online,
    predict,
    serve,
    server,
    tables,
    train,
    vectors,
    word2vec,
)
from tf_ps.cli.output.tensorflow_output import message_of


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(tf_ps.__version__, prog_name="tf-ps")
def commands() -> None:
    """Embedding tables with billions of 64-bit keys for Keras models."""


for command in (
    demo.demo,
    train.train,
    evaluate.evaluate,
    predict.predict,
    predict.export,
    serve.serve,
    online.online,
    follow.follow,
    inspect.inspect,
    server.server,
    cluster.cluster,
    launch.launch,
    launch.worker,
    tables.tables,
    word2vec.word2vec,
    vectors.vectors,
):
    commands.add_command(command)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    logging.getLogger("tf_ps").addHandler(logging.StreamHandler())
    logging.getLogger("tf_ps").propagate = False
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    # An exit, not a kill, so that local servers and temporary files are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        commands(prog_name="tf-ps")
    except Exception as error:
        message = message_of(error)
        if message is None or os.environ.get("TF_PS_TRACEBACK"):
            raise
        sys.exit(f"Error: {message}")
