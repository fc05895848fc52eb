"""Reads a sparse table that PaddlePaddle saved as text.

A line has a key, its counters, the wide weight and its state, and, if the key has earned them, the
vector and its state. Their order is the accessor's.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tf_ps.config.optimizers import SGD, Adam, Optimizer, ShowAdagrad
from tf_ps.config.table_settings import TableSettings
from tf_ps.errors import TableError
from tf_ps.storage import records
from tf_ps.storage.files import StorageOptions
from tf_ps.storage.filesystem import resolve
from tf_ps.storage.folder import Folder
from tf_ps.storage.paddle_accessors import COUNTERS, ORDERS, Accessor, Fields, Lines, identify
from tf_ps.storage.records import Records

T = TypeVar("T")

# The floats of state for n weights, as (per weight, per row).
RULES = {
    "naive": (0, 0),
    "adagrad": (0, 1),
    "std_adagrad": (1, 0),
    "adam": (2, 2),
    "shared_adam": (0, 4),
}
_PART = re.compile(r"part-\d+-(?P<shard>\d+)(\.gz)?")


def _rules_of(optimizer: Optimizer) -> tuple[str, ...]:
    """Paddle's rules whose state this optimiser can go on from."""
    if isinstance(optimizer, ShowAdagrad):
        return ("std_adagrad",) if optimizer.per_weight else ("adagrad",)
    if isinstance(optimizer, Adam) and not optimizer.amsgrad:
        return ("adam", "shared_adam")
    return ("naive",) if isinstance(optimizer, SGD) and not optimizer.momentum else ()


class _Block:
    """The weights and state of the wide part or of the vector, within a line."""

    def __init__(self, weights: int, optimizer: Optimizer, rule: str | None) -> None:
        self.weights, self._optimizer = weights, optimizer
        self.rule = rule or next(iter(_rules_of(optimizer)), "")
        if self.rule not in RULES:
            raise ValueError(f"Name the rule that wrote the files: one of {', '.join(RULES)}.")
        self.keeps_state = self.rule in _rules_of(optimizer)
        self.state_width = RULES[self.rule][0] * weights + RULES[self.rule][1]

    def state(self, state: NDArray[Any]) -> tuple[NDArray[Any], Any]:
        """tf_ps's state for these fields, and the number of updates so far."""
        if not isinstance(self._optimizer, Adam):
            return state, 0
        # Paddle keeps beta ** (updates + 1). The first power is exact for longer, until it
        # underflows.
        with np.errstate(divide="ignore", invalid="ignore"):
            first = np.log(state[:, -2]) / np.log(self._optimizer.beta_1)
            second = np.log(state[:, -1]) / np.log(self._optimizer.beta_2)
        powers = np.nan_to_num(np.where(state[:, -2] > 1e-30, first, second))
        repeats = self.weights if self.rule == "shared_adam" else 1
        return state[:, :-2].repeat(repeats, 1), np.clip(np.rint(powers) - 1, 0, 2**31)


class SavedTable:
    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: TableSettings,
        rule: str | None,
        wide_rule: str | None,
        options: StorageOptions,
        accessor: str | None = None,
    ) -> None:
        if not settings.wide and settings.dim != 1:
            raise ValueError(
                "Paddle's rows have a wide weight, embed_w. Make the table with wide=True and "
                "dim=embedx_dim, or with dim=1 if embedx_dim is 0."
            )
        self._folder, self._settings = Folder(path, options), settings
        self._wide = _Block(1, settings.effective_wide_optimizer, wide_rule or rule)
        self._vector = _Block(settings.dim * settings.wide, settings.optimizer, rule)
        self.with_state = self._wide.keeps_state and self._vector.keeps_state
        self._names = [name for name in self._folder.names() if _PART.fullmatch(name)]
        shards = sorted(int(part["shard"]) for part in map(_PART.fullmatch, self._names) if part)
        if not shards:
            raise TableError(
                f"{self._folder.path} has no files like part-000-00000.gz. Name one sparse "
                "table's own folder, such as MODEL/000."
            )
        if wrong := [number for number, shard in enumerate(shards) if number != shard]:
            missing = shards[wrong[0]] > wrong[0]
            problem = f"lacks shard {wrong[0]}" if missing else f"has shard {wrong[0] - 1} twice"
            raise TableError(f"{self._folder.path} {problem}.")
        self._accessor = self._find_accessor(accessor)

    def blocks(self) -> Iterator[Records]:
        return self._read(lambda text: self._records(_parse(text)))

    def _find_accessor(self, name: str | None) -> Accessor:
        blocks = {"embed_state": self._wide, "embedx_state": self._vector}
        widths = {field: block.state_width for field, block in blocks.items()}
        widths["embedx_w"] = self._vector.weights
        squares = [field for field, block in blocks.items() if block.rule.endswith("adagrad")]
        known = {each: Accessor(each, widths, squares) for each in ORDERS}
        if self._wide.state_width != 1:  # it has room for Adagrad's state only
            del known["CtrDoubleAccessor"]
        if name is None:
            return identify(list(known.values()), self._read(_parse), self._folder.path)
        if name not in known:
            raise ValueError(
                f"With the rule {self._wide.rule}, `accessor` must be one of {', '.join(known)}, "
                f"but is {name!r}. SparseAccessor writes as CtrCommonAccessor does."
            )
        return known[name]

    def _read(self, parse: Callable[[list[bytes]], T]) -> Iterator[T]:
        for path in map(self._folder.file, self._names):
            filesystem, inside = resolve(path, self._folder.options)
            rest, first_line = b"", 1
            try:
                with filesystem.open_input_stream(inside) as stream:
                    while chunk := stream.read(records.BLOCK_BYTES):
                        *lines, rest = (rest + chunk).split(b"\n")
                        yield _parse_or_blame(parse, lines, path, first_line)
                        first_line += len(lines)
            except OSError as error:
                raise TableError(f"{path} is truncated or damaged: {error}") from None
            if rest.strip():
                raise TableError(f"{path}, line {first_line}: the file ends inside this line.")

    def _checked_fields(self, lines: Lines) -> Fields:
        short, full = self._accessor.lengths
        if len(wrong := lines.lengths[~np.isin(lines.lengths, (short, full))]):
            raise ValueError(
                f"expected {short} or {full} fields for embedx_dim {self._vector.weights} and the "
                f"rule {self._vector.rule}, found {wrong[0]}. Check the table's dim and `rule`."
            )
        fields = self._accessor.split(lines)
        for problem, found in self._accessor.violations(lines, fields).items():
            if found.any():
                raise ValueError(
                    f"as a row of {self._accessor.name}, its {problem}. Check the table's dim "
                    f"and `rule`, and that the accessor was SparseAccessor or one of "
                    f"{', '.join(ORDERS)}."
                )
        if (padding := self._settings.padding_id) is not None and (lines.keys == padding).any():
            raise ValueError(
                f"key {padding} has a row, but is this table's padding. Make the table with "
                "padding_id=None."
            )
        return fields

    def _records(self, lines: Lines) -> Records:
        fields = self._checked_fields(lines)
        rows = np.zeros(len(lines.keys), records.record_type(self._settings, self.with_state))
        rows["key"] = lines.keys
        fields["unseen_days"] = fields["unseen_days"].clip(0, 65535)
        for name in COUNTERS:
            rows[name] = fields[name][:, 0]
        is_full = (lines.lengths == self._accessor.lengths[1]) | (not self._settings.wide)
        rows["stage"] = np.where(is_full, records.STAGE_FULL, records.STAGE_WIDE)
        rows["weights"] = np.hstack([fields["embed_w"], fields["embedx_w"]])
        if self.with_state and self._settings.state_width:
            state, rows["updates"] = self._wide.state(fields["embed_state"])
            if self._settings.wide:
                rows["wide_updates"] = rows["updates"]
                vector_state, rows["updates"] = self._vector.state(fields["embedx_state"])
                state = np.hstack([state, vector_state])
            rows["state"] = state
        return rows


def _parse_or_blame(
    parse: Callable[[list[bytes]], T], lines: list[bytes], path: str, first_line: int
) -> T:
    try:
        return parse(lines)
    except ValueError as error:
        if len(lines) == 1:
            raise ValueError(f"{path}, line {first_line}: {error}") from None
        half = len(lines) // 2
        _parse_or_blame(parse, lines[:half], path, first_line)
        _parse_or_blame(parse, lines[half:], path, first_line + half)
        raise


def _parse(lines: list[bytes]) -> Lines:
    text = pc.ascii_trim_whitespace(pa.array(lines, pa.binary()).cast(pa.string()))
    tokens = pc.ascii_split_whitespace(text.filter(pc.not_equal(text, "")))
    numbers = tokens.flatten().cast(pa.float64()).to_numpy()
    if not np.isfinite(numbers).all():
        raise ValueError("a value is not finite.")
    keys = pc.list_element(tokens, 0).cast(pa.uint64()).to_numpy()
    return Lines(keys, pc.list_value_length(tokens).to_numpy(), numbers)


def settings_for(dim: int, rule: str, wide_rule: str, padding_id: int | None) -> TableSettings:
    """The equivalent of a Paddle table, with Paddle's default rates and bounds."""
    scalar = _optimizer_for(wide_rule)
    if dim == 0:
        return TableSettings(1, padding_id=padding_id, optimizer=scalar)
    vector = _optimizer_for(rule)
    return TableSettings(dim, True, padding_id=padding_id, optimizer=vector, wide_optimizer=scalar)


def _optimizer_for(rule: str) -> Optimizer:
    if rule == "naive":
        return SGD(0.05, bounds=(-10, 10))
    if rule.endswith("adam"):
        return Adam(epsilon=1e-8, bounds=(-10, 10))
    return ShowAdagrad(per_weight=rule == "std_adagrad", bounds=(-10, 10))
