"""Digests that name a value or a file."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from stockade.errors import InputError
from stockade.spec.files import open_regular


def digest_of(value: object) -> str:
    """The same for equal JSON values, however they were laid out."""
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def settings_of(model: BaseModel) -> dict[str, Any]:
    """What a model's digest covers. Defaults are left out, so a key that a later release adds changes no digest.

    A changed default would then go unseen, so tests/released pins every one.
    """
    return model.model_dump(mode="json", exclude_defaults=True)


def file_digest(path: Path) -> str:
    try:
        with open_regular(path) as file:
            return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.", "Give the path of a file that you can read.") from None
