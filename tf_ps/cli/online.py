"""`tf-ps online`."""

import logging
from importlib import resources
from pathlib import Path

import click

from tf_ps.cli.options.workers import job_of, servers_option, workers_option
from tf_ps.cli.output.tensorflow_output import import_tensorflow

_SECONDS_TO_FINISH_A_PASS = 3600


def log_progress() -> None:
    logger = logging.getLogger("tf_ps")
    logger.setLevel(logging.INFO)
    for handler in logger.handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))


@click.command()
@click.argument(
    "job", default="job.yaml", metavar="[JOB.yaml]", type=click.Path(dir_okay=False, path_type=Path)
)
@click.option("--init", is_flag=True, help="Write a commented job file there, and stop.")
@click.option("--check", is_flag=True, help="Only check the job file.")
@servers_option
@workers_option
@click.option(
    "--heter-workers",
    type=click.IntRange(0),
    default=0,
    help="The towers train in this many processes of their own, which the workers feed.",
)
def online(
    job: Path, init: bool, check: bool, servers: str | None, workers: int | None, heter_workers: int
) -> None:
    """Train on logs as they land, and publish bases and deltas for serving.

    It resumes from the output's last checkpoint. SIGTERM ends it after the present pass.
    """
    if init:
        if job.exists():
            raise click.ClickException(f"{job} exists. Name another file, or delete it.")
        template = resources.files("tf_ps.online.config") / "job_template.yaml"
        job.write_bytes(template.read_bytes())
        click.echo(
            f"Wrote {job}. Set its `schedule` and `data`, and run: tf-ps online {job}", err=True
        )
        return
    from tf_ps.online.config.job_file import JobFile

    file = JobFile.read(job)
    log_progress()
    if check:
        import_tensorflow()
        from tf_ps.online.building import check_code

        check_code(file)
        click.echo("\n".join([*file.notes, f"{job} is valid."]))
        return
    with job_of(servers, workers, heter_workers, grace=_SECONDS_TO_FINISH_A_PASS):
        import_tensorflow(devices=not file.keys.synchronous)
        from tf_ps.online.building import run

        run(job)
