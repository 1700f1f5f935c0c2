"""The wheel holds all that a cell is made from, and works away from the checkout."""

import ast
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name

from stockade.client.warden import ask_now
from stockade.wire.host import Ping
from tests.core.leftovers import leftovers
from tests.wardens import wait_until

CHECKOUT = Path(__file__).parents[2]


def test_every_import_is_a_declared_dependency():
    """The tests' environment also holds the `dev` extra, which would hide one that a user lacks."""
    stated = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {canonicalize_name(re.match(r"[\w.-]+", each)[0]) for each in stated}
    imported = set()
    for path in (CHECKOUT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                imported |= {name.partition(".")[0] for name in names}
    imported -= {"stockade", "trio", *sys.stdlib_module_names}  # trio is imported only by a caller that runs on it
    providers = importlib.metadata.packages_distributions()
    assert {name for name in imported if not declared & set(map(canonicalize_name, providers.get(name, ())))} == set()


def test_a_cell_runs_from_the_wheel(spare_home, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = set(wheel.namelist())
    source = CHECKOUT / "src"
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file() and path.suffix != ".pyc"}
    assert {"stockade/py.typed", "stockade/engine/init/main.c"} < files <= shipped

    def stockade(*words):
        command = [sys.executable, *words]
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(command, cwd=tmp_path, env=environment, input=b"", capture_output=True).stdout

    assert str(tmp_path) in stockade("-c", "import stockade; print(stockade.__file__)").decode()
    assert stockade("-m", "stockade", "exec", "--isolation", "gvisor", "--", "echo", "ran") == b"ran\n"
    os.kill(ask_now(Ping()).pid, signal.SIGTERM)
    wait_until(lambda: not spare_home.socket.exists())
    assert leftovers(spare_home) == []
