"""The wire's messages as lines of text. `python -m tests.protocols.lines` adds today's to this protocol's file."""

import json
from collections.abc import Iterator
from pathlib import Path

from stockade.engine.framing import Kind
from stockade.warden.session import handlers
from stockade.wire.failures import Failure
from stockade.wire.message import LeaseRequest
from stockade.wire.notes import Note, WindowSize
from stockade.wire.version import PROTOCOL, Hello

FOLDER = Path(__file__).parent


def recorded(protocol: int) -> set[str]:
    return set((FOLDER / f"{protocol}.txt").read_text().splitlines())


def spoken() -> set[str]:
    messages = {each.__name__: each for each in (Hello, Failure, Note, WindowSize)}
    for name, handler in handlers().items():
        messages |= {name: handler.request, f"{name}:reply": handler.request.reply_type()}
        if issubclass(handler.request, LeaseRequest):
            messages[f"{name}:ready"] = handler.request.ready_type()
    frames = {f"frame:{kind.name} is {kind.value}" for kind in Kind}
    return frames.union(*(lines_of(name, model) for name, model in messages.items()))


def lines_of(name: str, model) -> set[str]:
    schema = model.model_json_schema()
    return set(_lines(name, schema, schema.get("$defs", {})))


def _lines(path: str, schema: dict, named: dict) -> Iterator[str]:
    """Each type or value that a key may have is a line, so that allowing one more is an addition."""
    if "default" in schema:  # what is not stated is not sent, so the other end's default gives the meaning
        yield f"{path} defaults to {json.dumps(schema['default'], sort_keys=True)}"
    if name := schema.get("$ref", "").rpartition("/")[2]:
        # A policy is a stored format, which tests/surface and tests/released hold still.
        yield from [f"{path} is a policy"] if name == "Policy" else _lines(path, named[name], named)
    for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _lines(path, each, named)
    if "enum" in schema or "const" in schema:
        yield from (f"{path} is {json.dumps(value)}" for value in schema.get("enum", [schema.get("const")]))
    elif "type" in schema:
        yield f"{path} is {schema['type']}"
    parts = {f".{key}": each for key, each in schema.get("properties", {}).items()}
    parts |= {f"[{index}]": each for index, each in enumerate(schema.get("prefixItems", ()))}
    values = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
    for step, each in (parts | {"[]": schema.get("items"), ".*": values}).items():
        if isinstance(each, dict):
            yield from _lines(path + step, each, named)
    yield from (f"{path}.{key} is required" for key in schema.get("required", ()))


def breaks(before: set[str], now: set[str]) -> list[str]:
    """What has gone, and each key that a message has come to require, which an older end would not send."""
    required = (line for line in now - before if line.endswith(" is required"))
    newly = [f"new: {line}" for line in required if f"{line.rpartition('.')[0]} is object" in before]
    return sorted([f"gone: {line}" for line in before - now] + newly)


if __name__ == "__main__":
    (file := FOLDER / f"{PROTOCOL}.txt").touch()
    file.write_text("".join(f"{line}\n" for line in sorted(recorded(PROTOCOL) | spoken())))
