"""`tf-ps follow`."""

import json
import signal
import threading
from typing import TYPE_CHECKING

import click

import tf_ps
from tf_ps.cli.online import log_progress
from tf_ps.cli.options.storage_option import storage_option

if TYPE_CHECKING:
    from tf_ps.storage.files import StorageOptions


@click.command()
@click.argument("output")
@click.option(
    "--servers",
    envvar="TF_PS_SERVERS",
    default="1",
    metavar="N|ADDRESSES",
    help="The serving servers, at HOST:PORT,HOST:PORT; never the trainer's. Or start N on this "
    "machine, which end with this command. By default TF_PS_SERVERS, or 1.",
)
@click.option("--once", is_flag=True, help="Stop when the copy is current.")
@click.option(
    "--poll",
    default=5.0,
    show_default=True,
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
)
@click.option(
    "--in-place",
    is_flag=True,
    help="Load a base over the old rows, while predictions wait. It halves the memory needed.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each release.")
@storage_option
def follow(
    output: str,
    servers: str,
    once: bool,
    poll: float,
    in_place: bool,
    as_json: bool,
    storage_options: "StorageOptions",
) -> None:
    """Keep a serving copy current with the bases and deltas in an online job's OUTPUT.

    tf_ps.online.ServingModel predicts against it.
    """
    from tf_ps.serving.follower import Applied, Follower

    def say(applied: Applied) -> None:
        text = f"applied {applied.release} in {applied.seconds:.2f} s: {applied.rows:,} rows"
        click.echo(json.dumps(applied._asdict()) if as_json else text)

    log_progress()
    is_own = servers.isdecimal()
    with tf_ps.local_cluster(int(servers)) if is_own else tf_ps.connect(servers) as cluster:
        addresses = ",".join(cluster.addresses)
        click.echo(json.dumps({"servers": addresses}) if as_json else f"serving on {addresses}")
        follower = Follower(output, side_by_side=not in_place, storage_options=storage_options)
        if once:
            while applied := follower.step():
                say(applied)
            if not follower.tables:
                raise click.ClickException(f"{output} has no base yet. Is it the job's `output`?")
            return
        stop = threading.Event()
        # In a thread, since the wait that it interrupts may hold the event's lock.
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
        follower.run(poll, stop=stop, on_applied=say)
