"""Fetches wheels with the operator's own pip settings. No package's code runs here."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from stockade.errors import InputError
from stockade.inputs.images.tools import run_tool
from stockade.spec.files import read_text

# --only-binary does not stop pip from building a dependency that is given by address. Building takes a process.
_PIP = """
import runpy, sys
def refuse(event, _):
    if event in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"):
        raise PermissionError("Stockade lets no package run code while it is stocked")
sys.addaudithook(refuse)
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""
_HASH = re.compile(r"\s+--hash[= ]\s*(sha(?:256|384|512):[0-9a-fA-F]+)")


def checked_requirement(line: str, source: str) -> str:
    try:
        requirement = Requirement(_HASH.sub("", line).strip())
    except InvalidRequirement:
        requirement = None
    if requirement is None or requirement.url or requirement.name.endswith((".whl", ".zip", ".tar.gz", ".tar", ".tgz")):
        raise InputError(
            f"{source}: {line!r:.100} is not a requirement such as NAME==VERSION.",
            "Give files with --file. Put index addresses and other options in pip's own configuration.",
        )
    return " ".join([str(requirement), *(f"--hash={digest.lower()}" for digest in _HASH.findall(line))])


def read_requirements(path: Path) -> list[str]:
    found, gathered = [], ""
    for number, line in enumerate([*read_text(path).split("\n"), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        gathered += line.removesuffix("\\")
        if not line.endswith("\\"):
            if gathered.strip():
                found.append(checked_requirement(gathered.strip(), f"{path}, line {number}"))
            gathered = ""
    return found


async def fetch_wheels(requirements: Sequence[str], version: str, folder: Path, *, dependencies: bool) -> list[Path]:
    def failure(complaint: str) -> Exception:
        reason = complaint[max(0, complaint.find("ERROR: ")) :]
        fix = "Check its name, version and hash. If it has no wheel, fetch its source and give that with --file."
        return InputError(f"pip could not fetch wheels for Python {version}:\n{reason[:1500]}", fix)

    folder.mkdir()
    (listing := folder / "requirements.txt").write_text("\n".join(requirements), encoding="utf-8")
    argv = [sys.executable, "-I", "-c", _PIP, "download", "--only-binary=:all:", f"--python-version={version}"]
    argv += ["--no-input", "--disable-pip-version-check", "--quiet", f"--dest={folder}", f"--requirement={listing}"]
    await run_tool(argv if dependencies else [*argv, "--no-deps"], failure, cwd=folder)
    return sorted(folder.glob("*.whl"))
