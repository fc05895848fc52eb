"""`tf-ps inspect`: how click logs are read, what they hold, and how large their table will be."""

import contextlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from tf_ps.cli.options.data_options import DataOptions, data_options
from tf_ps.cli.output.tensorflow_output import import_tensorflow

if TYPE_CHECKING:
    from tf_ps.data import Layout, Progress
    from tf_ps.data.summary import Summary


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--dim", default=16, type=click.IntRange(1), show_default=True, help="Vector width.")
@click.option("--limit", type=click.IntRange(1), help="Read no more than this many examples.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@data_options(trains=False)
def inspect(
    files: Sequence[str], dim: int, limit: int | None, as_json: bool, data: DataOptions
) -> None:
    """Show how FILE is read, what it holds, and the memory that its table will need."""
    import_tensorflow()
    from tf_ps.data.summary import report

    layout = data.detect(files)
    found = report(layout, *_summarise(files, layout, data, limit), dim)
    if as_json:
        click.echo(json.dumps(found))
    else:
        _print(layout, found)


def _summarise(
    files: Sequence[str], layout: "Layout", data: DataOptions, limit: int | None
) -> tuple["Summary", "Progress"]:
    import rich.console
    import rich.progress

    from tf_ps.data.passes import Passes
    from tf_ps.data.summary import Summary

    labels = layout.label is not None
    passes = Passes(files, layout, labels=labels, skip_bad_lines=data.skip_bad_lines, **data.access)
    summary, console = Summary(layout), rich.console.Console(stderr=True)
    bar = rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal)
    with bar, contextlib.closing(passes.read(passes.next_random(), mix=False)) as pieces:
        task = bar.add_task("Reading", total=passes.progress.total_bytes)
        for examples in pieces:
            summary.add(examples if limit is None else examples[: limit - summary.examples])
            bar.update(task, completed=passes.progress.bytes_read)
            if summary.examples == limit:
                break
    return summary, passes.progress


def _print(layout: "Layout", report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Column, Table

    def table(*headings: str) -> Table:
        numbers = (Column(heading, justify="right") for heading in headings[1:])
        return Table(Column(headings[0], overflow="fold"), *numbers, box=None, pad_edge=False)

    slots = table("slot", "coverage", "values/example", "distinct")
    for slot in report["slots"]:
        distinct = _count(slot["distinct"], slot["distinct_is_exact"])
        slots.add_row(
            slot["name"], f"{slot['coverage']:.1%}", f"{slot['values_per_example']:.2f}", distinct
        )
    numbers = table("numeric", "coverage", "min", "max")
    for column in report["numeric"]:
        bounds = ("" if column[end] is None else f"{column[end]:.7g}" for end in ("min", "max"))
        numbers.add_row(column["name"], f"{column['coverage']:.1%}", *bounds)

    click.echo(layout.describe())
    # Names are the user's text, not markup.
    console = Console(markup=False, emoji=False, highlight=False)
    for each in (slots, numbers):
        if each.row_count:
            console.line()
            console.print(each)
    click.echo(f"\nexamples:    {report['examples']:,}")
    if report["skipped_lines"]:
        click.echo(f"skipped:     {report['skipped_lines']:,} bad lines")
    _print_labels(report["labels"])
    click.echo(f"keys:        {_count(report['keys'], report['keys_is_exact'])}")
    click.echo(f"table:       about {decimal(report['table_bytes'])} at width {report['dim']}")
    sizes = {
        name.removesuffix("_bytes"): decimal(report[name]) for name in report if "_bytes" in name
    }
    click.echo(
        "             {bfloat16} in bfloat16, {int8} in int8, {int8_without_counts} also without "
        "counts;\n             {tiered_memory} with a tenth of its rows in memory, and up to "
        "{tiered_disk} of disk".format(**sizes)
    )


def _count(count: int, exact: bool) -> str:
    return f"{count:,}" if exact else f"~{count:,}"


def _print_labels(labels: list[dict[str, Any]]) -> None:
    if not labels:
        click.echo("label rate:  no label was found; name it with --label")
    for label in labels:
        name = f" ({label['name']})" if len(labels) > 1 else ""
        if label["task"] == "binary":
            click.echo(f"label rate:  {_label_rate(label['mean'])}{name}")
        else:
            click.echo(f"label mean:  {label['mean']:.4g}{name}")


def _label_rate(rate: float) -> str:
    if rate in (0, 1):
        return f"{rate:.0%}: there is only one class, and training needs both"
    return f"{100 * rate:.4g}%"
