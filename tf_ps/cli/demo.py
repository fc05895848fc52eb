"""`tf-ps demo`."""

import tempfile
from pathlib import Path

import click

from tf_ps.cli.options.training_options import json_option
from tf_ps.cli.options.workers import servers_option
from tf_ps.cli.output.tensorflow_output import import_tensorflow
from tf_ps.cli.train import train


@click.command()
@servers_option
@json_option
def demo(servers: str | None, as_json: bool) -> None:
    """Train wide&deep on a generated click log."""
    import_tensorflow()
    from tf_ps.models.runs import generated_log

    click.echo("This click log is generated. `tf-ps train FILE` takes a real one.", err=True)
    with tempfile.TemporaryDirectory(prefix="tf_ps-") as scratch:
        training, validation = Path(scratch, "train.csv"), Path(scratch, "validation.csv")
        generated_log.write(training, 200_000, seed=0)
        generated_log.write(validation, 20_000, seed=1)
        arguments = [str(training), f"--validation={validation}", "--table=demo", "--epochs=1"]
        arguments += [f"--servers={servers}"] * bool(servers) + ["--json"] * as_json
        train.main(arguments, standalone_mode=False)
