"""Makes docs/reference.md and the schemas from the code. Run it as `python -m tests.docs.reference`."""

import json
import re
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

from stockade.cli._main import application
from stockade.evidence.events import KINDS
from stockade.measure.read.columns import COLUMNS
from stockade.spec.plan.plan import Plan
from stockade.spec.plan.schemas import json_schema
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.triggers import Triggers

ROOT = Path(__file__).parents[2]
COMMAND = "python -m tests.docs.reference"
# By the name of the validator that reads the quantity.
UNITS = {
    "_bytes": {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "GB": 10**9, "MB": 10**6, "B": 1},
    "_seconds": {"d": 86400, "h": 3600, "m": 60, "s": 1},
}
PAGE = """# Reference

This page is made from the code by `{command}`, so do not edit it.
It lists the [policy's keys](#policy-keys), the [plan's keys](#plan-keys), the [commands](#commands), the
[kinds of event](#events) and the [columns of a run table](#run-table-columns).

## Policy keys

Sizes take `KiB`, `MiB` and `GiB`, or `kB`, `MB` and `GB`; a bare `2G` is refused as ambiguous. Durations look like
`90s`, `30m` or `1h30m`. Zero is refused, so no value means unlimited. `[]` marks the keys of each entry in a list.

{policy}

## Plan keys

{plan}

## Commands

{commands}

## Events

An event holds those of its kind's fields that its observer knows, and may hold more.

{events}

## Run table columns

Case, spaces and punctuation in a column's name are ignored. A name after a semicolon is used only if those
before it are absent.

{columns}
"""


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in line) + " |" for line in lines)


def parts(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from parts(argument)


def section_in(field):
    models = (part for part in parts(field.annotation) if not typing.get_origin(part) and isinstance(part, type))
    return next((model for model in models if issubclass(model, BaseModel)), None)


def choices(field):
    literals = [part for part in parts(field.annotation) if typing.get_origin(part) is typing.Literal]
    words = [word for literal in literals for word in typing.get_args(literal)]
    if set(words) == set(Triggers.model_fields) or len(words) < 2:
        return ""
    return " Values: " + ", ".join(f"`{word}`" for word in words) + "."


def default(field):
    if field.is_required():
        return "required"
    value = field.default
    if field.default_factory or value in (None, (), ""):
        return ""
    for item in field.metadata:
        for unit, scale in UNITS.get(getattr(getattr(item, "func", None), "__name__", ""), {}).items():
            if value % scale == 0:
                return f"{int(value // scale)}{unit}"
    if type(value) in (int, float):
        return f"{value:,}".removesuffix(".0")
    return f"`{json.dumps(value)}`".replace('"', "")


def keys(model, prefix, shown):
    """A row for each key. A section that `shown` already holds is referred to, and not repeated."""
    inherited = model.__base__ in shown
    for name, field in model.model_fields.items():
        if inherited and name not in model.__annotations__:
            continue
        key, section = prefix + (field.alias or name), section_in(field)
        meaning = (field.description or "") + ("" if model is Triggers else choices(field))
        if section is Triggers:
            meaning += choices(Triggers.model_fields["canary_read"])
        if section in shown:
            meaning += f" It has the keys of {shown[section]}."
        elif section and section.__base__ in shown:
            meaning += f" It has the keys of {shown[section.__base__]}, and those below."
        yield f"`{key}`", "" if key == "name" else default(field), meaning
        if section and section not in shown:
            shown[section] = f"`{key}`"
            yield from keys(section, key + ("[]." if typing.get_origin(field.annotation) is tuple else "."), shown)


def key_rows():
    shown = {Policy: "a policy"}
    return {"policy": list(keys(Policy, "", shown)), "plan": list(keys(Plan, "", shown))}


def plain(usage):
    """Without Python's types, which say nothing to someone at a shell."""
    if not re.match(r"-+\w", usage):
        return usage.split(" <")[0]
    return re.sub(r"<list\[(\w+)\]>", lambda found: f"<{found[1].lower()}>...", usage)


def commands(command, path):
    if command.hidden:
        return
    if len(path) > 1 and command.help:
        yield f"### {' '.join(path)}"
        yield command.help.strip()
        records = (each.get_help_record(typer.Context(command)) for each in command.params)
        if rows := [(f"`{plain(usage)}`", meaning) for usage, meaning in filter(None, records)]:
            yield table(["Argument", "Meaning"], rows)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, [*path, name])


def page():
    events = [(f"`{name}`", ", ".join(kind.fields.split()), kind.risk) for name, kind in KINDS.items()]
    columns = [(f"`{name}`", ", ".join(names.split()).replace(", |,", ";")) for name, names in COLUMNS.items()]
    return PAGE.format(
        command=COMMAND,
        **{kind: table(["Key", "Default", "Meaning"], rows) for kind, rows in key_rows().items()},
        commands="\n\n".join(commands(typer.main.get_command(application([])), ["stockade"])),
        events=table(["Kind", "Fields", "Risk"], events),
        columns=table(["Field", "Recognised names"], columns),
    )


if __name__ == "__main__":
    (ROOT / "docs/reference.md").write_text(page())
    for kind in ("plan", "policy"):
        (ROOT / f"schemas/{kind}.schema.json").write_text(json.dumps(json_schema(kind), indent=2) + "\n")
