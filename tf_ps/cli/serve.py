"""`tf-ps serve`."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tf_ps.cli.online import log_progress
from tf_ps.cli.options import listening
from tf_ps.cli.options.storage_option import storage_option
from tf_ps.cli.options.trained_model import is_online_output, model_argument
from tf_ps.cli.output.tensorflow_output import import_tensorflow

if TYPE_CHECKING:
    from tf_ps.serving.server.sources import Source
    from tf_ps.storage.files import StorageOptions


@click.command()
@model_argument
@click.option(
    "--listen",
    default="127.0.0.1:8501",
    show_default=True,
    metavar="HOST:PORT",
    help="For HTTP. Port 0 picks a free one.",
)
@click.option(
    "--grpc-port",
    type=listening.port_or_off,
    default="0",
    metavar="PORT|off",
    help="On the same host.  [default: a free one]",
)
@click.option("--name", default="model", show_default=True, help="The model's name in requests.")
@click.option("--release", metavar="DAY/NAME", help="Stay on this one, such as 20240501/delta-3.")
@click.option(
    "--poll",
    default=0.5,
    show_default=True,
    type=click.FloatRange(0, 86_400, min_open=True),
    metavar="SECONDS",
    help="Between two looks for a new release.",
)
@click.option(
    "--servers",
    metavar="ADDRESSES",
    help="Keep the rows on the table servers at HOST:PORT,HOST:PORT, and not in this process.",
)
@click.option(
    "--precision",
    type=click.Choice(["float32", "int8"]),
    default="float32",
    show_default=True,
    help="Of the vectors. int8 has a scale for each row.",
)
@click.option(
    "--import",
    "modules",
    multiple=True,
    metavar="MODULE|FILE.py",
    help="Code that registers the model's own layers with Keras.",
)
@click.option("--lenient", is_flag=True, help="Take a missing feature as null; skip unknown ones.")
@click.option("--max-request-size", type=listening.size, default="8M", show_default=True)
@click.option(
    "--max-rows", type=click.IntRange(1), default=10_000, show_default=True, help="In a request."
)
@click.option(
    "--max-requests",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    help="At once. Further ones get a 503.",
)
@listening.security_options
@storage_option
def serve(
    folder: str,
    phase: str | None,
    listen: str,
    grpc_port: int | None,
    name: str,
    release: str | None,
    poll: float,
    servers: str | None,
    precision: str,
    modules: Sequence[str],
    lenient: bool,
    max_request_size: int,
    max_rows: int,
    max_requests: int,
    token_file: str | None,
    read_token_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    insecure: bool,
    storage_options: "StorageOptions",
) -> None:
    """Answer requests for predictions over HTTP and gRPC, until SIGTERM or Ctrl-C.

    DIR is the --out folder of `train`, a .keras file, or an online job's output, whose new
    releases it follows.
    """
    from tf_ps.client.cluster import cluster_at, embedded
    from tf_ps.config.user_code import module_named
    from tf_ps.rpc.binding import bindable

    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise click.BadParameter("use letters, digits, '_', '.' and '-'.", param_hint="--name")
    if "://" not in folder and not os.path.exists(folder):
        raise click.BadParameter(f"{folder!r} does not exist.", param_hint="'DIR'")
    if (phase or release) and not is_online_output(folder):
        flag = "--phase" if phase else "--release"
        raise click.UsageError(f"{flag} is for an online job's output, which {folder} is not.")
    tls = listening.certificate_of(tls_cert, tls_key)
    tokens = listening.tokens_of(token_file, read_token_file)
    host, port = bindable(listen, insecure or bool(tokens and tls))
    # The model's own tables stay empty, and must not attach to those that a trainer uses.
    os.environ.pop("TF_PS_SERVERS", None)
    cluster = embedded() if servers is None else cluster_at(servers.replace(",", " ").split())

    import_tensorflow()
    from tf_ps.serving.server.loader import Loader
    from tf_ps.serving.server.query import Limits
    from tf_ps.serving.server.serve import Addresses, serve
    from tf_ps.serving.server.service import Service

    def announce(addresses: Addresses) -> None:
        click.echo(f"listening on {host}:{addresses.http_port}")
        if addresses.grpc_port:
            click.echo(f"gRPC on {host}:{addresses.grpc_port}")

    log_progress()
    for module in modules:
        try:
            module_named(module)
        except ImportError as error:
            raise click.BadParameter(str(error), param_hint="--import") from None
    with ExitStack() as scratch:
        source = _source(folder, phase, release, storage_options, scratch)
        loader = Loader(source, cluster, int8=precision == "int8", poll_seconds=poll)
        limits = Limits(max_request_size, max_rows, max_requests, lenient)
        serve(
            Service(name, loader, limits, tokens), Addresses(host, port, grpc_port), tls, announce
        )


def _source(
    folder: str,
    phase: str | None,
    release: str | None,
    storage_options: "StorageOptions",
    scratch: ExitStack,
) -> "Source":
    from tf_ps.models.runs.model_folder import ModelFolder
    from tf_ps.releases.store import Store
    from tf_ps.serving.server.sources import KerasFile, OnlineOutput

    if is_online_output(folder):
        return OnlineOutput(Store(folder, storage_options), phase, release)
    if os.path.isfile(folder):
        return KerasFile(Path(folder), None, None, scratch)
    model = ModelFolder(Path(folder))
    return KerasFile(model.model_file, model.layout(), model.tables_directory, scratch)
