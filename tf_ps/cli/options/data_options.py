"""The flags that say how to read click logs. TensorFlow is imported only once files are read."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from tf_ps.cli.options.storage_option import STORAGE_FLAG

if TYPE_CHECKING:
    import tensorflow as tf

    from tf_ps.data import Layout
    from tf_ps.data.passes import Passes

Command = Callable[..., Any]


def _names(_context: click.Context, _flag: click.Parameter, given: Sequence[str]) -> Any:
    names = [name.strip() for each in given for name in each.split(",") if name.strip()]
    return names if given else None


def _labels(_context: click.Context, _flag: click.Parameter, given: Sequence[str]) -> Any:
    return [name for each in given for name in each.split(",") if name.strip()] or None


def _groups(context: click.Context, flag: click.Parameter, given: Sequence[str]) -> Any:
    return [_names(context, flag, [each]) for each in given] or None


def by_column(kind: "click.ParamType[Any]", may_be_bare: bool = False) -> Callable[..., Any]:
    """Reads `COL=VALUE,...` into a dict, and a VALUE alone as it is."""

    def parse(context: click.Context, flag: click.Parameter, given: Sequence[str]) -> Any:
        pairs = [each.rpartition("=") for each in _names(context, flag, given) or ()]
        values = {
            name.strip(): kind.convert(text.strip(), flag, context) for name, _, text in pairs
        }
        if "" in values and not (may_be_bare and len(pairs) == 1):
            raise click.BadParameter("Give each value with its column, as COL=VALUE.")
        return values.get("", values or None)

    return parse


def _separators(_context: click.Context, _flag: click.Parameter, given: Sequence[str]) -> Any:
    pairs = [re.fullmatch(r"(?s)(.*?\w.*?)=(.+)", each) for each in given]
    if any(pairs) and not all(pairs):
        raise click.BadParameter("Give one TEXT for all columns, or COL=TEXT for each.")
    return {pair[1]: pair[2] for pair in pairs if pair} or (given[-1] if given else None)


def _delimiter(_context: click.Context, _flag: click.Parameter, given: str | None) -> str | None:
    return "\t" if given in ("tab", r"\t") else given


COLUMNS: dict[str, Any] = {"metavar": "COL,...", "multiple": True, "callback": _names}

_LAYOUT_FLAGS: dict[str, dict[str, Any]] = {
    "--format": {
        "metavar": "NAME",
        "help": "criteo, csv, tsv, parquet, jsonl, tfrecord, vw, multislot, slot:value, "
        "value:slot, libsvm or libffm. This and the columns' roles are detected unless given.",
    },
    "--label": {**COLUMNS, "callback": _labels, "help": "The column or slot of each label."},
    "--label-threshold": {
        "metavar": "[COL=]X",
        "multiple": True,
        "callback": by_column(click.FLOAT, may_be_bare=True),
        "help": "A label of X or more is positive, as a rating of 4 or 5 is with 4.",
    },
    "--task": {
        "metavar": "[COL=]binary|regression",
        "multiple": True,
        "callback": by_column(click.Choice(["binary", "regression"]), may_be_bare=True),
        "help": "Predict the probability of a positive label, or the label's number.",
    },
    "--positive": {"metavar": "VALUE", "help": "The label of a click, if labels are two words."},
    "--weight": {"metavar": "COL", "help": "The column that holds each example's weight."},
    "--id": {"metavar": "COL", "help": "The column that names each example. It is no feature."},
    "--numeric": {
        **COLUMNS,
        "help": "Columns of numbers. Whole numbers are categories by default.",
    },
    "--categorical": {**COLUMNS, "help": "Columns of categories, whatever they look like."},
    "--ignore": {**COLUMNS, "help": "Columns to leave out."},
    "--multi-value": {**COLUMNS, "help": "Columns with several values in a cell."},
    "--separator": {
        "metavar": "[COL=]TEXT",
        "multiple": True,
        "callback": _separators,
        "help": "What separates those values. Repeat it to give columns their own. [default: |]",
    },
    "--share": {
        **COLUMNS,
        "callback": _groups,
        "help": "Columns in which a value is one key, as item,history. Repeat for more groups.",
    },
    "--sequence": {
        "metavar": "COL=LENGTH,...",
        "multiple": True,
        "callback": by_column(click.IntRange(1)),
        "help": "List columns that keep their last LENGTH values in order, and are not pooled.",
    },
    "--columns": {**COLUMNS, "help": "All columns, if no header or first example has them."},
    "--slots": {**COLUMNS, "help": "The slots of a slot file; for MultiSlot all, in order."},
    "--data-feed": {"metavar": "FILE", "help": "A Paddle .pbtxt that lists the slots."},
    "--prefixes": {
        **COLUMNS,
        "help": "Text before a MultiSlot line's slots, such as ins_id,content.",
    },
}
# These describe a file rather than its meaning, so prediction may override them.
_DIALECT_FLAGS: dict[str, dict[str, Any]] = {
    "--delimiter": {"metavar": "CHAR", "callback": _delimiter, "help": "One, 'tab' or ::."},
    "--decimal": {"type": click.Choice([".", ","]), "help": "The decimal mark."},
    "--encoding": {"metavar": "NAME", "help": "The text's encoding, if not UTF or Windows-1252."},
    "--no-quotes": {"is_flag": True, "help": "Quotation marks are ordinary characters."},
}
DIALECT = ("delimiter", "decimal", "encoding", "quotes")
_READING_FLAGS: dict[str, dict[str, Any]] = {
    "--pipe-command": {
        "metavar": "COMMAND",
        "help": "A shell command that converts each file, from standard input to standard output.",
    },
    "--skip-bad-lines": {"is_flag": True, "help": "Count and report bad lines, and go on."},
    "--storage-option": STORAGE_FLAG,
}
_SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "--negative-rate": {
        "type": click.FloatRange(0, 1, min_open=True),
        "help": "Train on this share of the negatives, weighted so that predictions stay right.",
    },
}


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """What the user gave, as arguments for `tf_ps.data`."""

    layout: dict[str, Any]
    access: dict[str, Any]
    skip_bad_lines: bool
    negative_rate: float

    def detect(self, files: Sequence[str]) -> "Layout":
        from tf_ps.data import detect

        return detect(files, **self.layout, **self.access)

    def read(
        self, files: Sequence[str], layout: "Layout", *, training: bool = False, **options: Any
    ) -> "tf.data.Dataset":
        """`tf_ps.data.read`. Negatives are downsampled only for `training`."""
        from tf_ps.data import read

        rate = self.negative_rate if training else 1.0
        return read(files, self._in_dialect(layout), **self._reading(rate), **options)

    def passes(self, files: Sequence[str], layout: "Layout", **options: Any) -> "Passes":
        """What `read` would read for training."""
        from tf_ps.data.passes import Passes

        reading = self._reading(self.negative_rate)
        return Passes(files, self._in_dialect(layout), **reading, **options)

    def _in_dialect(self, layout: "Layout") -> "Layout":
        given = self.layout.keys() & DIALECT
        return dataclasses.replace(layout, **{name: self.layout[name] for name in given})

    def _reading(self, negative_rate: float) -> dict[str, Any]:
        return {
            "negative_rate": negative_rate,
            "skip_bad_lines": self.skip_bad_lines,
            **self.access,
        }


def data_options(*, detects: bool = True, trains: bool = True) -> Callable[[Command], Command]:
    """Adds the flags to a command, which gets them as one argument, `data: DataOptions`.

    A command that reads under a saved layout neither `detects` nor `trains`.
    """
    flags = (_LAYOUT_FLAGS if detects else {}) | _DIALECT_FLAGS | _READING_FLAGS
    flags |= _SAMPLING_FLAGS if trains else {}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_data(*args: Any, **kwargs: Any) -> Any:
            given = {name: kwargs.pop(name) for name in (f[2:].replace("-", "_") for f in flags)}
            access = {
                "pipe_command": given.pop("pipe_command"),
                "storage_options": given.pop("storage_option"),
            }
            skip, rate = given.pop("skip_bad_lines"), given.pop("negative_rate", None) or 1.0
            given["quotes"] = False if given.pop("no_quotes") else None
            layout = {name: value for name, value in given.items() if value is not None}
            return command(*args, data=DataOptions(layout, access, skip, rate), **kwargs)

        decorated: Command = with_data
        for flag, settings in reversed(flags.items()):
            decorated = click.option(flag, **settings)(decorated)
        return decorated

    return decorate
