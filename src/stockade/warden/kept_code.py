"""The warden runs from a copy of root's side, so that an upgrade changes no module or script under a live cell."""

import hashlib
import shutil
from pathlib import Path

from stockade.spec.home import Home

_PARTS = ("warden", "cell", "gateway", "images", "wire", "evidence", "tools", "spec", "engine")
_FILES = ("__init__.py", "errors.py")


def digest_of_code(package: Path) -> str:
    files = [package / name for name in _FILES] + [path for part in _PARTS for path in (package / part).rglob("*")]
    digest = hashlib.sha256()
    for path in sorted(files):
        if path.is_file() and path.parent.name != "__pycache__":
            digest.update(bytes(path.relative_to(package)) + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def keep_code(package: Path, home: Home) -> Path:
    """The folder to put on Python's path. Call it with the home's lock held, since other copies are removed."""
    kept = home.path / "code" / digest_of_code(package)
    if not kept.exists():
        shutil.rmtree(kept.parent, ignore_errors=True)
        new = kept.with_name("new")
        for part in _PARTS:  # with their times, so that the compiled modules stay valid
            shutil.copytree(package / part, new / package.name / part)
        for name in _FILES:
            shutil.copy2(package / name, new / package.name)
        for path in new.rglob("*"):  # root runs them, and the gateway's user must read them
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
        new.rename(kept)
    return kept
