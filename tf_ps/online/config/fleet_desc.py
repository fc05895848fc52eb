"""A sparse table's settings from PaddlePaddle's `fleet_desc` prototxt, of PSLib or of one-PS."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import text_format

_OPTIMIZERS = {
    "sparsenaivesgdrule": "naive",
    "sparseadagradsgdrule": "adagrad",
    "stdadagradsgdrule": "std_adagrad",
    "sparseadamsgdrule": "adam",
    "sparsesharedadamsgdrule": "shared_adam",
}
_SECRET = re.compile(r"passw|ugi|secret|token|fs_client")
MAX_BYTES, MAX_DEPTH = 16 << 20, 50


class _Message:
    """Read without a schema, since PSLib's is not published. It knows which fields were taken."""

    def __init__(self) -> None:
        self._fields: dict[str, list[Any]] = {}
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def all(self, name: str) -> list[Any]:
        self._taken.add(name)
        return self._fields.get(name, [])

    def part(self, *names: str) -> "_Message":
        found = [each for name in names for each in self._fields.get(name, [])]
        return next((each for each in found if isinstance(each, _Message)), _Message())

    def text(self, name: str, default: str = "") -> str:
        return str(next(reversed(self.all(name)), default))

    def number(self, name: str, default: float) -> float:
        return _number(name, self.text(name, str(default)))

    def unused(self, path: str = "") -> Iterator[str]:
        """A message of which nothing was taken is named as a whole."""
        for name, values in self._fields.items():
            for value in values if name not in self._taken else ():
                if isinstance(value, _Message) and value._was_used():
                    yield from value.unused(f"{path}{name}.")
                elif isinstance(value, _Message):
                    number = value._fields.get("table_id")
                    yield path + name + (f" (table {number[0]})" if number else "")
                else:
                    yield path + name + ("" if _SECRET.search(name) else f" ({value})")

    def _was_used(self) -> bool:
        inner = [each for values in self._fields.values() for each in values]
        return bool(self._taken & set(self._fields)) or any(
            each._was_used() for each in inner if isinstance(each, _Message)
        )


def _number(name: str, text: str) -> float:
    try:
        return text_format.ParseFloat(text)
    except ValueError:
        raise ValueError(f"`{name}` must be a number, but is {text!r}.") from None


def _parse(tokens: Any, end: str = "", depth: int = 0) -> _Message:
    if depth > MAX_DEPTH:
        raise ValueError(f"A fleet_desc may have at most {MAX_DEPTH} levels of nesting.")
    message = _Message()
    while not (tokens.TryConsume(end) if end else tokens.AtEnd()):
        values = message._fields.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if not tokens.TryConsume("["):
            values.append(_value(tokens, depth))
        else:
            while not tokens.TryConsume("]"):
                values.append(_value(tokens, depth))
                tokens.TryConsume(",")
        _ = tokens.TryConsume(",") or tokens.TryConsume(";")
    return message


def _value(tokens: Any, depth: int) -> Any:
    for start, end in ("{}", "<>"):
        if tokens.TryConsume(start):
            return _parse(tokens, end, depth + 1)
    if tokens.token[:1] in ("'", '"'):
        return tokens.ConsumeString()
    if not re.fullmatch(r"[\w.+-]+", word := tokens.token):
        raise tokens.ParseError("Expected a value.")
    tokens.NextToken()
    return word


def table_keys(path: Path, table_id: int | None = None) -> tuple[dict[str, Any], list[str]]:
    """The keys of a job file's table, and the settings that they do not cover."""
    with path.open("rb") as file:
        if len(text := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        root = _parse(text_format.Tokenizer(text.decode("utf-8-sig").splitlines()))
    except (text_format.ParseError, UnicodeDecodeError) as error:
        place = f", at line {error.GetLine()}" if isinstance(error, text_format.ParseError) else ""
        raise ValueError(f"{path} is not a prototxt file in UTF-8{place}.") from None
    table = _choose(root, path, table_id)
    accessor = table.part("accessor")
    kind = accessor.text("accessor_class", "CtrCommonAccessor")
    counts = accessor.part("downpour_accessor_param", "ctr_accessor_param")
    per_show = counts.text("show_scale", str("Unit" not in kind)).lower() in ("true", "t", "1")
    optimizer, start = _optimizer(accessor, "embedx_sgd_param", per_show)
    keys: dict[str, Any] = {
        "dim": int(accessor.number("embedx_dim", 8)),
        "wide": kind != "DownpourSparseValueAccessor",
        "optimizer": optimizer,
        "initializer": start,
    }
    if keys["wide"]:
        wide_optimizer, wide_start = _optimizer(accessor, "embed_sgd_param", per_show)
        starts_at_zero = counts.text("zero_init", "true").lower() in ("true", "t", "1")
        keys |= {"wide_optimizer": wide_optimizer} if wide_optimizer != optimizer else {}
        keys |= {} if starts_at_zero else {"wide_initializer": wide_start}
        keys |= _policy(accessor, counts)
    return keys, list(dict.fromkeys(root.unused()))


def _choose(root: _Message, path: Path, table_id: int | None) -> _Message:
    server = root.part("server_param") if "server_param" in root else root
    tables = server.part("downpour_server_param")._fields.get("downpour_table_param", [])
    sparse = {
        str(table._fields.get("table_id", [0])[0]): table
        for table in tables
        if isinstance(table, _Message) and _is_sparse(table)
    }
    if not sparse:
        raise ValueError(f"{path} has no sparse `downpour_table_param` under `server_param`.")
    chosen = next(iter(sparse)) if table_id is None and len(sparse) == 1 else str(table_id)
    if chosen not in sparse:
        raise ValueError(
            f"{path} has the sparse tables {', '.join(sparse)}. Give one as `table_id`."
        )
    for name in ("table_id", "type"):
        sparse[chosen].all(name)
    return sparse[chosen]


def _is_sparse(table: _Message) -> bool:
    kinds = [*table._fields.get("type", []), *table._fields.get("table_class", []), "sparse"]
    return "sparse" in str(kinds[0]).lower() or kinds[0] == "0"


def _optimizer(
    accessor: _Message, own: str, per_show: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    name, given = "adagrad", accessor.part("sparse_sgd_param")
    if own in accessor or "sparse_commonsgd_param" in accessor:
        common = accessor.part(own, "sparse_commonsgd_param")
        stated = common.text("name", name)
        name = _OPTIMIZERS.get(stated.lower(), stated.lower())
        if name not in _OPTIMIZERS.values():
            raise ValueError(
                f"The optimiser {stated!r} has no equivalent. Use one of {[*_OPTIMIZERS.values()]}."
            )
        given = common.part(name.rpartition("_")[2])
    is_adam = name.endswith("adam")
    optimizer: dict[str, Any] = {
        "type": "SGD",
        "learning_rate": given.number("learning_rate", 0.001 if is_adam else 0.05),
    }
    if is_adam:
        optimizer |= {
            "type": "Adam",
            "beta_1": given.number("beta1_decay_rate", 0.9),
            "beta_2": given.number("beta2_decay_rate", 0.999),
            "epsilon": given.number("ada_epsilon", 1e-8),
        }
    elif name != "naive":
        optimizer |= {
            "type": "ShowAdagrad",
            "initial_g2sum": given.number("initial_g2sum", 3),
            "per_weight": name == "std_adagrad",
            "per_show": per_show,
        }
    if bounds := given.all("weight_bounds"):
        optimizer["bounds"] = [_number("weight_bounds", str(bound)) for bound in bounds]
    reach = given.number("initial_range", 1e-4)
    return optimizer, {"type": "uniform", "minval": -reach, "maxval": reach} if reach else {
        "type": "zeros"
    }


def _policy(accessor: _Message, counts: _Message) -> dict[str, Any]:
    return {
        "admission": {"type": "ScoreThreshold", "score": accessor.number("embedx_threshold", 10)},
        "score": {
            "nonclick": counts.number("nonclk_coeff", 0.1),
            "click": counts.number("click_coeff", 1),
        },
        "retention": {
            "decay": counts.number("show_click_decay_rate", 0.98),
            "min_score": counts.number("delete_threshold", 0.8),
            "max_unseen_days": int(counts.number("delete_after_unseen_days", 30)),
        },
        "publish": {
            "min_score": counts.number("base_threshold", 1.5),
            "max_unseen_days": int(counts.number("delta_keep_days", 16)),
            "min_delta_score": counts.number("delta_threshold", 0.25),
        },
    }
