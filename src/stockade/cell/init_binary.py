"""The static program that starts every service and runs its commands."""

import functools
from pathlib import Path

from stockade import engine
from stockade.spec.home import Home
from stockade.tools.compiler import compiled


@functools.cache
def init_binary(home: Home) -> Path:
    return compiled("init", Path(engine.__file__).with_name("init"), home)
