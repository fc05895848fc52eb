"""Reads a job file, and says what is wrong with it. That needs no TensorFlow."""

import dataclasses
import difflib
import inspect
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import pydantic
from pydantic import BaseModel

from tf_ps.config.table_settings import check_name
from tf_ps.online.config import fleet_desc, job_yaml
from tf_ps.online.config.job_keys import JobKeys, PhaseKeys
from tf_ps.online.config.overlap import check_apart
from tf_ps.releases.schedule import DEFAULT_SOURCE, check_template


@dataclasses.dataclass(frozen=True)
class JobFile:
    """Paths in it are relative to its own folder."""

    path: Path
    keys: JobKeys
    notes: list[str]  # what an imported fleet_desc has that is not used

    def resolve(self, path: str) -> str:
        return _resolve(self.path, path)

    def source_of(self, phase: PhaseKeys) -> str:
        return phase.data or next(iter(self.keys.data))

    def table_of(self, phase: PhaseKeys) -> str:
        return phase.network.table or next(iter(self.keys.tables))

    def refusal(self, *problems: tuple[str, str]) -> ValueError:
        return _refusal(self.path, list(problems))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "JobFile":
        path = Path(path)
        raw, notes = job_yaml.read(path), list[str]()
        data = raw.get("data")
        is_single = isinstance(data, dict) and {*map(type, data.values())} != {dict}
        if is_single:
            raw["data"] = {DEFAULT_SOURCE: data}
        tables = raw.get("tables")
        for name, table in tables.items() if isinstance(tables, dict) else ():
            if isinstance(table, dict) and "fleet_desc" in table:
                tables[name] = _imported(path, name, table, notes)  # type: ignore[index]
            match table:
                case {"tiering": {"directory": str(directory)} as tiering} if directory:
                    tiering["directory"] = _resolve(path, directory)
        try:
            job = cls(path, JobKeys.model_validate(raw), notes)
            problems = list(_contradictions(job))
        except pydantic.ValidationError as error:
            problems = list(dict(map(_explain, error.errors())).items())
        if is_single:
            problems = [(re.sub(r"^data\.data\b", "data", key), text) for key, text in problems]
        if problems:
            raise _refusal(path, problems)
        return job


def _resolve(job: Path, path: str) -> str:
    return path if "://" in path else os.path.join(job.absolute().parent, os.path.expanduser(path))


def _refusal(path: Path, problems: list[tuple[str, str]]) -> ValueError:
    return ValueError("\n".join(f"{path}, {key}: {text}" for key, text in problems))


def _imported(job: Path, name: str, table: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """The table's own keys go over the imported ones."""
    own = dict(table)
    path, table_id = _resolve(job, str(own.pop("fleet_desc"))), own.pop("table_id", None)
    try:
        keys, unused = fleet_desc.table_keys(Path(path), table_id)
    except (OSError, OverflowError, ValueError) as error:
        raise _refusal(job, [(f"tables.{name}.fleet_desc", str(error))]) from None
    notes += [f"Table '{name}' does not use {each} of {Path(path).name}." for each in unused]
    for key, value in own.items():
        is_partial = (
            isinstance(value, dict) and "type" not in value and isinstance(keys.get(key), dict)
        )
        keys[key] = {**keys[key], **value} if is_partial else value
    return keys


def _section_at(location: tuple[Any, ...]) -> type[BaseModel]:
    def sections(annotation: Any) -> list[type[BaseModel]]:
        if (
            inspect.isclass(annotation)
            and not get_args(annotation)
            and issubclass(annotation, BaseModel)
        ):
            return [annotation]
        return [found for inner in get_args(annotation) for found in sections(inner)]

    section: type[BaseModel] = JobKeys
    parts = iter(location)
    for part in parts:
        if part in section.model_fields:
            if section is JobKeys and part in ("data", "tables"):
                next(parts, None)  # a name of the user's
            section = next(iter(sections(section.model_fields[part].annotation)), section)
    return section


def _explain(error: Any) -> tuple[str, str]:
    # Pydantic puts the members of a union in the path.
    path = [
        p for p in error["loc"] if not re.match(r"(str|bool|constrained-\w+)$|\w+\[|\[", str(p))
    ]
    key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).lstrip(".")
    kind, value = error["type"], error["input"]
    if kind == "missing":
        return key, "is missing. Add it; `tf-ps online --init FILE` shows how."
    if kind == "extra_forbidden":
        return key, "is not a key. " + _choose(path[-1], _section_at(tuple(path[:-1])).model_fields)
    if kind == "value_error":
        return key, str(error["ctx"]["error"])
    wanted = {
        "model_type": "must be keys with values, indented under it",
        "dict_type": "must be keys with values, indented under it",
        "too_short": "must have at least one entry",
        "string_pattern_mismatch": "must be letters, digits, '_' or '-'"
        if path[-1] == "name"
        else "must be FILE.py:NAME or MODULE:NAME",
    }.get(kind, error["msg"].replace("Input should", "must"))
    return key, f"{wanted}, but is {'empty' if value is None else repr(value)[:80]}."


def _choose(given: Any, known: Any) -> str:
    close = difflib.get_close_matches(str(given), list(known), 1)
    return f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(known)}."


def _contradictions(job: JobFile) -> Any:
    keys, inputs = job.keys, dict[str, Any]()  # what each shared network is given

    def attempt(key: str, check: Callable[..., Any], *values: Any) -> Any:
        try:
            check(*values)
        except ValueError as error:
            yield key, str(error)

    def among(key: str, name: str | None, known: Any, what: str) -> Any:
        if name is not None and name not in known:
            yield (
                key,
                f"`{what}` has no {name!r}. " + (_choose(name, known) if known else "Add it."),
            )

    for name in keys.tables:
        yield from attempt(f"tables.{name}", check_name, name)
    for name, data in keys.data.items():
        yield from attempt(
            f"data.{name}.template", check_template, keys.schedule.make(), data.template
        )
        where = job.resolve(keys.output), job.resolve(data.root)
        yield from attempt("output", check_apart, *where, data.template, keys.schedule.make())
    for name in (keys.start_from and keys.start_from.tables) or ():
        yield from among("start_from.tables", name, keys.tables, "tables")
    for place, phase in enumerate(keys.phases):
        key, network = f"phases[{place}]", phase.network
        if any(other.name.casefold() == phase.name.casefold() for other in keys.phases[:place]):
            yield f"{key}.name", f"{phase.name!r} is an earlier phase's too. Rename one."
        if phase.data is None and len(keys.data) > 1:
            yield f"{key}.data", f"is missing. Name one of: {', '.join(keys.data)}."
        yield from among(f"{key}.data", phase.data, keys.data, "data")
        named: dict[str, Any] = {
            "network.table": [network.table],
            "network.tables": network.tables.values(),
            "rare_items.table": [phase.rare_items and phase.rare_items.table],
            "update_tables": [] if isinstance(phase.update_tables, bool) else phase.update_tables,
            "copy_tables.pairs": sum(phase.copy_tables.pairs, ()) if phase.copy_tables else [],
        }
        for inner, names in named.items():
            for each in names:
                yield from among(f"{key}.{inner}", each, keys.tables, "tables")
        slots = phase.slots or keys.slots or []
        if repeated := [slot for slot, times in Counter(slots).items() if times > 1]:
            yield (
                f"{key}.slots" if phase.slots else "slots",
                f"has {repeated[0]!r} twice. Remove one.",
            )
        if network.function:
            continue
        for layer in network.tower:
            yield from among(
                f"{key}.network.tower",
                layer if isinstance(layer, str) else None,
                keys.shared,
                "shared",
            )
        width: Any = network.cvm, job.table_of(phase), network.tables, job.source_of(phase), slots
        for layer in network.tower:
            if isinstance(layer, str) and inputs.setdefault(layer, width) != width:
                advice = "Put a layer of one size before it in every tower."
                yield f"{key}.network.tower", f"gives {layer!r} another input than before. {advice}"
            width = keys.shared.get(layer, [0])[-1] if isinstance(layer, str) else layer
        if network.table is None and len(keys.tables) > 1:
            yield f"{key}.network.table", f"is missing. Name one of: {', '.join(keys.tables)}."
        elif (table := job.table_of(phase)) in keys.tables and not keys.tables[table].wide:
            yield (
                f"tables.{table}.wide",
                "must be true for a declared network, which has a wide part.",
            )
        for name in {job.table_of(phase), *network.tables.values()} if network.cvm else ():
            if name in keys.tables and not keys.tables[name].counts:
                yield f"{key}.network.cvm", f"needs the counts that table {name!r} does not keep."
        for earlier in keys.phases[:place] if network.cvm else ():
            updates = earlier.update_tables
            counts = updates if isinstance(updates, bool) else job.table_of(phase) in updates
            same = job.table_of(earlier) == job.table_of(phase) and job.source_of(
                earlier
            ) == job.source_of(phase)
            if counts and same and not earlier.network.function:
                yield (
                    f"{key}.network.cvm",
                    (
                        f"would show the clicks that '{earlier.name}' has just counted from the "
                        f"same examples. Put '{phase.name}' first, or set update_tables of "
                        f"'{earlier.name}' to false."
                    ),
                )
