"""Fetches Debian packages with apt, which checks the archive's signatures."""

import email
import re
import typing
from collections.abc import Sequence
from pathlib import Path

from stockade.errors import HostError, InputError
from stockade.inputs.images.default import default_release
from stockade.inputs.images.tools import run_tool, tools_bin
from stockade.spec.home import Home
from stockade.spec.mirror_manifest import ControlField
from stockade.tools.apt import private_apt
from stockade.tools.archive import archive_file, known_archive, without_passwords
from stockade.tools.installed import installed_tools


async def fetch_debs(
    names: Sequence[str], files: Sequence[Path], sources: Sequence[str], folder: Path, *, dependencies: bool
) -> list[Path]:
    """With `dependencies`, all that `names` and `files` need on a system that has only the essential packages."""

    def failure(complaint: str) -> Exception:
        fix = "Check the names and versions. An archive keeps only its current versions."
        return InputError(f"apt could not fetch the packages:\n{without_passwords(complaint)}", fix)

    if not tools_bin():
        raise HostError("Fetching Debian's packages needs the tools of `stockade setup`.", "Run this on the host.")
    home = Home.from_environment()
    archive = known_archive(home) if not sources or archive_file(home).exists() else None
    if archive and not sources:
        sources = archive.sources(await default_release())
    inside = private_apt(installed_tools().tree, folder, sources, archive.proxies if archive else {}, files)
    apt = [*inside, "apt-get", "--quiet=2"]
    await run_tool([*apt, "update"], failure)
    fetch = ["install", "--download-only", "--yes", *map(str, files)] if dependencies else ["download"]
    await run_tool([*apt, *fetch, *names], failure)
    return sorted((folder / "archives").glob("*.deb"))


async def describe_deb(path: Path) -> dict[str, object]:
    def failure(complaint: str) -> Exception:
        return InputError(f"{path} is not a Debian package: {complaint}", "Fetch it again.")

    tools = {"PATH": str(installed_tools().tree.bin)}  # dpkg-deb runs tar
    control = await run_tool(["dpkg-deb", "--field", path], failure, env=tools)
    fields = email.message_from_string(control.decode(errors="replace"))
    name, version = fields["Package"], fields["Version"] or ""
    return {
        "kind": "debian",
        "name": name,
        "version": version,
        "file": f"{name}_{re.sub('^[0-9]+:', '', version)}_{fields['Architecture']}.deb",
        "control": {key: " ".join(fields[key].split()) for key in typing.get_args(ControlField) if fields[key]},
    }
