"""The format of a click log and the role of each column. It is stored with users' models."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from tf_ps.data import raw_inputs
from tf_ps.storage.json_text import parse_json

VERSION = 2
TABULAR_FORMATS = ("criteo", "csv", "tsv", "parquet", "jsonl", "tfrecord", "vw", "arrow")
SLOT_FORMATS = ("multislot", "slot:value", "value:slot", "libsvm", "libffm")
FORMATS = TABULAR_FORMATS + SLOT_FORMATS
ROLES = ("label", "weight", "id", "slot", "dense", "floats", "ignored")
TASKS = ("binary", "regression")
MAX_SLOT_VALUES = 1_000_000
MAX_SEQUENCE = 10_000
MAX_COLUMNS = 50_000


@dataclass(frozen=True)
class Column:
    """A column of a table, or a slot of a slot file.

    Attributes:
        name: As in the file.
        role: "slot" (categories or keys), "dense" (`width` numbers), "floats" (any count of
            numbers), "label", "weight", "id" or "ignored".
        width: How many numbers a dense column has.
        multi_value: Whether a table's cell is a list, or text to split at the layout's separator.
        form: How a table wrote its categories, if all as whole numbers or as dates. A file that
            writes them otherwise gets a warning.
        task: What a label is: "binary", or any number for a "regression".
        threshold: A binary label is positive from this number up.
        key_space: The column whose keys a slot uses, so that a value is one row in both.
        sequence: A slot keeps this many values, the last of its list, in their order.
        separator: What stands between this column's values, if not the layout's separator.
        brackets: Whether a list is written as `[12, 65]` or `['a', 'b']`.
        mean: A regression label's mean in the first rows.
        scale: Its standard deviation there.

    Raises:
        ValueError: The role or the task is unknown, or two fields do not go together.

    Examples:
        >>> from tf_ps.data import Column, Layout
        >>> Layout("csv", (Column("click", "label"), Column("user"))).slots
        ('user',)
    """

    name: str
    role: str = "slot"
    width: int = 1
    multi_value: bool = False
    form: str | None = None
    task: str = "binary"
    threshold: float | None = None
    key_space: str | None = None
    sequence: int | None = None
    separator: str | None = None
    brackets: bool = False
    mean: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise ValueError(f"The role of {self.name!r} is {self.role!r}. Use one of {ROLES}.")
        if not 1 <= self.width <= (MAX_SLOT_VALUES if self.role == "dense" else 1):
            raise ValueError(
                f"The width of {self.name!r} is {self.width}. It must be 1, or for a dense column "
                f"up to {MAX_SLOT_VALUES:,}."
            )
        if self.separator == "":
            raise ValueError(f"The separator of {self.name!r} cannot be empty.")
        if self.brackets and len(self.separator or "") != 1:
            raise ValueError(f"{self.name!r} has brackets, so it needs a one-character separator.")
        if self.task not in TASKS:
            raise ValueError(f"The task of {self.name!r} is {self.task!r}. Use one of {TASKS}.")
        if self.threshold is not None and self.task != "binary":
            raise ValueError(
                f"A threshold makes {self.name!r} a binary label, but its task is {self.task}. "
                "Leave out one of the two."
            )
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise ValueError(f"The threshold of {self.name!r} must be finite: {self.threshold}.")
        if self.sequence is not None and not (
            isinstance(self.sequence, int) and 1 <= self.sequence <= MAX_SEQUENCE
        ):
            raise ValueError(
                f"The sequence {self.name!r} must have a length from 1 to {MAX_SEQUENCE:,}, but "
                f"has {self.sequence!r}."
            )


@dataclass(frozen=True)
class Layout:
    r"""How to read a click log: its format, and the role of each column. `detect` makes one.

    A layout of one tabular format reads the others too, with the columns in any order.

    Attributes:
        format: One of the formats that `detect` lists, or "arrow" for a table in memory.
        columns: A `Column` for each column or slot.
        ragged: Whether `ids` is `[batch, slots, None]` rather than `[batch, slots]`.
        positive: The label of a click, unless the labels are 1 and 0, 1 and -1, or true and false.
        negative: The other label.
        header: False if tables may come without a header, with the columns in this order.
        leading: The column of a first token without a colon, in the formats of pairs, and of a
            Vowpal Wabbit line's label.
        ignore_other_slots: Whether a slot that is not listed here is dropped without a warning.
        separator: What stands between the values of a multi-value cell.
        delimiter: What stands between cells. Detected for each file if None.
        decimal: The decimal mark. Detected for each file if None.
        encoding: The text's encoding. Detected for each file if None.
        quotes: False if a quotation mark in a table is an ordinary character.
        label_order: The labels, if there are several, as they lie along axis 1 of a batch's label.

    Raises:
        ValueError: No column holds categories, a name is repeated, or two fields do not go
            together.

    Examples:
        >>> _ = pathlib.Path("clicks.csv").write_text("click,user,price\n1,ann,2.5\n0,bo,1.5\n")
        >>> layout = tf_ps.data.detect("clicks.csv")
        >>> tf_ps.data.Layout.from_json(layout.to_json()) == layout
        True
    """

    format: str
    columns: tuple[Column, ...]
    ragged: bool = False
    positive: str | None = None
    negative: str | None = None
    header: bool = True
    leading: str | None = None
    ignore_other_slots: bool = False
    separator: str = "|"
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quotes: bool = True
    label_order: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", tuple(self.columns))
        object.__setattr__(self, "label_order", tuple(self.label_order))
        check_format(self.format)
        check_marks(self.delimiter, self.decimal, self.separator)
        names = Counter(column.name for column in self.columns)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"Two columns are named {repeated[0]!r}. Rename one.")
        if sorted(self.labels) != sorted(self.names("label")):
            raise ValueError(f"`label_order` must name the labels: {listing(self.names('label'))}.")
        for role in ("weight", "id"):
            if len(self.names(role)) > 1:
                raise ValueError(f"Only one column can be the {role}: {listing(self.names(role))}.")
        if self.leading is not None and self.leading not in names:
            raise ValueError(f"`leading` is {self.leading!r}, which is not among the columns.")
        if not self.slots:
            raise ValueError(
                f"None of the columns ({listing(list(names))}) holds categories or ids. "
                "Name those that do with --categorical."
            )
        if self.format == "libsvm" and (len(self.slots) > 1 or not self.ragged):
            raise ValueError("A libsvm layout has one slot, and is ragged.")
        if self.format in raw_inputs.WEIGHTED_FORMATS and not self.ragged:
            raise ValueError(f"A {self.format} layout is ragged.")
        if not self.ragged and any(c.multi_value and c.role == "slot" for c in self.columns):
            raise ValueError("A layout with multi-value columns must be ragged.")
        if not self.ragged and self.sequences:
            raise ValueError("A layout with sequences must be ragged.")

    def names(self, role: str) -> tuple[str, ...]:
        """Lists the columns that have one role.

        Args:
            role: One of the roles of a `Column`.

        Returns:
            Their names, in order.
        """
        return self._names_by_role.get(role, ())

    # Cached: readers ask once for each column, which would take quadratic time.
    @cached_property
    def _names_by_role(self) -> dict[str, tuple[str, ...]]:
        return {role: tuple(c.name for c in self.columns if c.role == role) for role in ROLES}

    @cached_property
    def _columns_by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    @property
    def tabular(self) -> bool:
        """Whether the format has named columns of raw values, and is not a slot file."""
        return self.format in TABULAR_FORMATS

    @property
    def slots(self) -> tuple[str, ...]:
        """The names along axis 1 of `ids`."""
        return self.names("slot")

    @property
    def dense(self) -> tuple[str, ...]:
        """The names along axis 1 of `dense`. A column of several numbers gives `name[0]`, ..."""
        return tuple(
            column.name if column.width == 1 else f"{column.name}[{i}]"
            for column in self.columns
            if column.role == "dense"
            for i in range(column.width)
        )

    @property
    def floats(self) -> tuple[str, ...]:
        """The names along axis 1 of `floats`."""
        return self.names("floats")

    @property
    def key_spaces(self) -> tuple[str, ...]:
        """For each slot, the name under which `FeatureKeys` would make its keys."""
        return tuple(c.key_space or c.name for c in self.columns if c.role == "slot")

    @property
    def sequences(self) -> dict[str, int]:
        """The length of each slot that is a sequence."""
        return {c.name: c.sequence for c in self.columns if c.role == "slot" and c.sequence}

    @property
    def labels(self) -> tuple[str, ...]:
        """The names along axis 1 of a batch's label."""
        return self.label_order or self.names("label")

    @property
    def tasks(self) -> dict[str, str]:
        """For each of the `labels`, "binary" or "regression"."""
        return {name: self.column(name).task for name in self.labels}

    def column(self, name: str) -> Column:
        """Finds a column.

        Args:
            name: Its name.

        Returns:
            The column.

        Raises:
            ValueError: There is none of that name.
        """
        if name in self._columns_by_name:
            return self._columns_by_name[name]
        known = listing([column.name for column in self.columns])
        raise ValueError(f"There is no column {name!r}. The columns are {known}.")

    @property
    def label(self) -> str | None:
        """The first of the `labels`."""
        return next(iter(self.labels), None)

    @property
    def weight(self) -> str | None:
        """The name of the column of sample weights, if any."""
        return next(iter(self.names("weight")), None)

    @property
    def id(self) -> str | None:
        """The name of the column that identifies the examples, if any."""
        return next(iter(self.names("id")), None)

    def feature_spec(self) -> dict[str, tf.TypeSpec]:
        """Describes the `x` that `read` gives.

        Returns:
            A spec for each entry, with any batch size.
        """
        return raw_inputs.feature_spec(self)

    def input_signature(self) -> dict[str, tf.TypeSpec]:
        """Describes what `features` takes.

        Returns:
            A spec for each column of a table, or else for each packed tensor.
        """
        return raw_inputs.input_signature(self)

    def features(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """Makes the `x` that `read` would give for the same values, in stock ops, for an export.

        Args:
            raw: Tensors that fit `input_signature()`.

        Returns:
            Tensors that fit `feature_spec()`.
        """
        return raw_inputs.features(self, raw)

    def to_json(self) -> str:
        """Serialises the layout.

        Returns:
            Text for `from_json`.
        """
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "Layout":
        """Restores a layout.

        Args:
            text: What `to_json` gave, or a model folder's `layout.json`.

        Returns:
            The layout.

        Raises:
            ValueError: The text is no layout, or is from a newer tf_ps.
        """
        try:
            fields = dict(parse_json(text))
            if (version := fields.pop("version")) > VERSION:
                raise ValueError(f"it has version {version}, and needs a newer tf_ps")
            return cls(**{**fields, "columns": [Column(**each) for each in fields["columns"]]})
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"Cannot read the layout: {error}") from None

    def describe(self) -> str:
        """Explains how the files are read.

        Returns:
            A few lines for a person to read.
        """
        label = ", ".join(self._describe_label(self.column(name)) for name in self.labels) or "none"
        lines = {"format": self.format, "label": label, "weight": self.weight, "id": self.id}
        groups = {
            "slots": self.slots,
            "multi-value": [_describe_list(c) for c in self.columns if c.multi_value],
            "sequences": [f"{name} (last {length})" for name, length in self.sequences.items()],
            "shared keys": [f"{c.name} with {c.key_space}" for c in self.columns if c.key_space],
            "numeric": self.dense + self.floats,
            "ignored": self.names("ignored"),
        }
        lines |= {key: f"{listing(names)} ({len(names)})" for key, names in groups.items() if names}
        return "\n".join(f"{key + ':':<13}{value}" for key, value in lines.items() if value)

    def _describe_label(self, column: Column) -> str:
        if column.task == "regression":
            return f"{column.name} (regression)"
        if column.threshold is not None:
            return f"{column.name} (positive: {column.threshold:g} and above)"
        return column.name + ("" if self.positive is None else f" (positive: {self.positive})")


def _describe_list(column: Column) -> str:
    if column.brackets:
        return f"{column.name} (in brackets)"
    return column.name + (f" (split at {column.separator!r})" if column.separator else "")


def listing(names: Sequence[str], most: int = 40) -> str:
    shown = names if len(names) <= most else [*names[: most // 4], "...", names[-1]]
    return ", ".join(name if len(name) <= 300 else name[:40] + "..." for name in shown)


def check_format(name: str) -> None:
    if name not in FORMATS:
        raise ValueError(
            f"The format {name!r} is unknown. Use one of {listing(FORMATS)}, or convert the files "
            "with --pipe-command."
        )


def check_column_count(count: int, file: str) -> None:
    if count > MAX_COLUMNS:
        raise ValueError(
            f"{file} has {count:,} columns, but the limit is {MAX_COLUMNS:,}. Write rare features "
            "as the values of one list column, or drop columns with --pipe-command."
        )


def check_marks(delimiter: str | None, decimal: str | None, separator: str) -> None:
    if delimiter and delimiter != "::" and (len(delimiter.encode()) > 1 or delimiter in '"\r\n\0'):
        raise ValueError(f"The delimiter must be one ASCII character or ::, but is {delimiter!r}.")
    if delimiter == "":
        raise ValueError("The delimiter must be one ASCII character or ::, but is empty.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"The decimal mark must be '.' or ',', but is {decimal!r}.")
    if not separator:
        raise ValueError("The separator of multi-value cells cannot be empty.")
