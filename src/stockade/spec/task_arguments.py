"""A task's arguments, as they are typed after `-T`."""

import contextlib
from typing import Any

import yaml

from stockade.errors import InputError


def task_argument(pair: str) -> tuple[str, Any]:
    """As `inspect eval` reads it: the value is YAML, and text with commas is a list."""
    name, equals, text = pair.partition("=")
    with contextlib.suppress(yaml.YAMLError):
        if equals:
            value = yaml.safe_load(text)
            return name.replace("-", "_"), value.split(",") if isinstance(value, str) and "," in value else value
    raise InputError(f"-T {pair}: not a name with a value.", "Write -T NAME=VALUE, with the value in YAML.")
