"""Lists what programs can depend on: Python signatures, command-line flags and protobuf numbers.

`python -m tests.public_surface` adds what is new to public_surface.json. It never removes anything:
what is recorded there was released, and must keep working.
"""

import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import click

import tf_ps
from tf_ps.cli.main import commands

RECORD = Path(__file__).with_suffix(".json")


def parameters(function):
    """Such as ["keys", "show=None", "*slot=None"], where a star marks a keyword-only one."""

    def default(value):
        plain = isinstance(value, bool | int | float | str | tuple | None)
        return "" if value is inspect.Parameter.empty else f"={value!r}" if plain else "=..."

    stars = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        "..."
        if each.kind is each.VAR_POSITIONAL
        else stars.get(each.kind, "") + name + default(each.default)
        for name, each in inspect.signature(function, follow_wrapped=False).parameters.items()
        if name not in ("self", "cls")
    ]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("tf_ps")


def members(cls):
    """Those that tf_ps defines. What a class inherits from Keras is Keras' to keep."""
    outside = [base for base in cls.__mro__ if not is_ours(base)]
    for name in sorted({name for base in cls.__mro__ if is_ours(base) for name in vars(base)}):
        if name == "__init__" or not (
            name.startswith("_") or any(hasattr(b, name) for b in outside)
        ):
            yield name, inspect.getattr_static(cls, name)


def python_surface(module, prefix):
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            yield from python_surface(value, path)
        elif inspect.isclass(value):
            yield path, []
            for member, found in members(value):
                function = getattr(found, "__func__", found)
                yield (
                    f"{path}.{member}",
                    parameters(function) if inspect.isfunction(function) else [],
                )
        else:
            yield path, parameters(inspect.unwrap(value)) if callable(value) else []


def command_surface(command, path):
    def listed(each):
        if isinstance(each, click.Argument):
            return [each.name.upper() + ("" if each.required else "=None")]
        kind = "" if each.required else "=flag" if each.is_flag else "=value"
        return [f"*{flag}{kind}" for flag in (*each.opts, *each.secondary_opts)]

    shown = [each for each in command.params if not getattr(each, "hidden", False)]
    yield path, [entry for each in shown for entry in listed(each)]
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_surface(subcommand, f"{path} {name}")


def message_surface(message):
    def field(each):
        repeated = each.is_repeated if hasattr(each, "is_repeated") else each.label == 3
        kind = each.message_type or each.enum_type
        return f"*{each.name}={each.number} {kind.name if kind else each.type}{'[]' * repeated}"

    yield message.full_name, [field(each) for each in message.fields]
    for enum in message.enum_types:
        yield enum.full_name, [f"*{value.name}={value.number}" for value in enum.values]
    for nested in message.nested_types:
        yield from message_surface(nested)


def protobuf_surface():
    for found in pkgutil.iter_modules(importlib.import_module("tf_ps.protos").__path__):
        file = importlib.import_module(f"tf_ps.protos.{found.name}").DESCRIPTOR
        for message in file.message_types_by_name.values():
            yield from message_surface(message)
        for service in file.services_by_name.values():
            calls = [f"*{m.name}={m.input_type.name} {m.output_type.name}" for m in service.methods]
            yield service.full_name, calls


def surface():
    parts = python_surface(tf_ps, "tf_ps"), command_surface(commands, "tf-ps"), protobuf_surface()
    return {name: entries for part in parts for name, entries in part}


def still_works(old, new):
    """Whether every call that the `old` entries allowed means the same under the `new`."""

    def positional(entries):
        return [entry for entry in entries if not entry.startswith("*")]

    def kept(entry, among):
        # A required one may become optional.
        return entry in among or (
            "=" not in entry and any(e.startswith(f"{entry}=") for e in among)
        )

    before, after = positional(old), positional(new)
    same_order = len(after) >= len(before) and all(map(kept, before, ([e] for e in after)))
    by_name = [*new, *(f"*{entry}" for entry in after)]
    required = [e for e in new if "=" not in e and e != "..." and not e.startswith("**")]
    return same_order and all(kept(e, by_name) for e in old) and all(e in old for e in required)


def breaks(recorded, now):
    return [
        f"{name}: was {entries}, is {now.get(name, 'gone')}"
        for name, entries in recorded.items()
        if name not in now or not still_works(entries, now[name])
    ]


if __name__ == "__main__":
    now = surface()
    if broken := breaks(json.loads(RECORD.read_text()) if RECORD.exists() else {}, now):
        sys.exit("\n".join(["These would break programs:", *broken]))
    lines = [f"{json.dumps(name)}: {json.dumps(now[name])}" for name in sorted(now)]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
