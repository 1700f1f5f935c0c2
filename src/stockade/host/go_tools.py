"""Builds the pinned gVisor, runc and BuildKit, as static programs, from their Go modules. Debian has none this new."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from stockade.errors import HostError
from stockade.host.steps import run, step
from stockade.tools import gvisor_fixes, pins
from stockade.tools.installed import builder_disk_in
from stockade.tools.tree import MACHINE, Network, Tree

_FIX = "Check that this host reaches a Go module proxy (GOPROXY names one) and has 4 GB free, then run this again."
_SETTINGS = ("GOPROXY", "GOSUMDB")
_CACHES = ("GOCACHE", "GOMODCACHE")
# runsc looks for these in `gvisor-bin`, beside itself. Each is one C file that needs no library.
# runsc-fd-parking is left out: it only hastens a teardown, and would stay beside each sandbox as the host's root.
_GVISOR_HELPERS = {"prewarmer": "gvisor-sentry-prewarmer", "procumounter": "gvisor-proc-umounter"}
_FREESTANDING = ("-Os", "-s", "-static", "-nostdlib", "-ffreestanding", "-fno-stack-protector", "-fno-pie", "-no-pie")
# The builder mostly waits for its steps, so it loses nothing without inlining. Go's own library is already compiled.
_COMPILED_QUICKLY = ("-gcflags=all=-l -dwarf=false", "-gcflags=std=")
# In the builder's jail, ADD unpacks a .tar.xz with the first, and a user's own runc may need the second.
_XZ, _LIBSECCOMP = "/usr/bin/xz", f"/usr/lib/{MACHINE}-linux-gnu/libseccomp.so.2"


class GoBuilder:
    """What it builds goes into a folder in `scratch`. So do Go's caches, unless the environment names others."""

    def __init__(self, tree: Tree, scratch: Path, proxies: Mapping[str, str]) -> None:
        caches = {name: Path(os.environ.get(name) or scratch / name).absolute() for name in _CACHES}
        for cache in caches.values():
            cache.mkdir(parents=True, exist_ok=True)
        environment = {
            **{name: str(cache) for name, cache in caches.items()},
            **dict.fromkeys(("HOME", "TMPDIR"), str(scratch)),
            "GOTOOLCHAIN": pins.GO,
            "GOFLAGS": "-trimpath -buildvcs=false -mod=readonly -modcacherw",
        }
        settings = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
        network = Network({**proxies, **settings}, scratch / "go")
        network.folder.mkdir(exist_ok=True)
        self._tree = tree
        self._inside = tree.inside(writable=[scratch, *caches.values()], environment=environment, network=network)

    async def build(self, program: str, folder: Path) -> None:
        await {"runsc": self._gvisor, "runc": self._runc, "buildkit": self._buildkit}[program](folder)

    async def _gvisor(self, folder: Path) -> None:
        async with step("Building gVisor, which takes about three minutes"):
            source, helpers = f"{folder}.source", folder / "gvisor-bin"
            shutil.copytree(await self._source(pins.GVISOR), source, copy_function=shutil.copyfile)
            gvisor_fixes.apply_fixes(Path(source))
            helpers.mkdir(parents=True)
            flags = f"-ldflags=-s -w -X {pins.GVISOR.path}/runsc/version.version={pins.version('runsc')}"
            for package, made in (("./runsc", folder / "runsc"), ("./runsc/cmd/sentry", helpers / "gvisor_sentry")):
                await self._run(source, "CGO_ENABLED=0", "go", "build", flags, f"-o={made}", package)
            for name, made_name in _GVISOR_HELPERS.items():
                await self._run(source, "gcc", *_FREESTANDING, f"-o{helpers / made_name}", f"runsc/{name}/{name}.c")

    async def _runc(self, folder: Path) -> None:
        async with step("Building runc"):
            source = await self._source(pins.RUNC)
            await self._run(
                source, "CGO_ENABLED=1", "go", "build", "-tags=seccomp,urfave_cli_no_docs,netgo,osusergo",
                "-buildmode=pie", "-ldflags=-s -w -linkmode external -extldflags -static-pie", f"-o={folder}/runc", ".",
            )  # fmt: skip

    async def _buildkit(self, folder: Path) -> None:
        async with step("Building BuildKit, which takes about two minutes"):
            source, root = Path(f"{folder}.source"), Path(f"{folder}.root")
            shutil.copytree(await self._source(pins.BUILDKIT), source, copy_function=shutil.copyfile)
            (source / "cmd/stockade").mkdir()
            for name, text in pins.BUILDER_SOURCES.items():
                (source / "cmd/stockade" / name).write_text(text)
            for name, file in (self._tree.with_libraries(_XZ) | self._tree.with_libraries(_LIBSECCOMP)).items():
                Path(f"{root}{name}").parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, f"{root}{name}")
            await self._run(
                str(source), "CGO_ENABLED=0", "GOGC=400", "go", "build", *_COMPILED_QUICKLY, "-ldflags=-s -w",
                f"-o={root}/builder", "./cmd/stockade",
            )  # fmt: skip
            folder.mkdir()
            await self._run("/", "chmod", "-R", "a+rX", str(root))
            await self._run("/", "mkfs.erofs", "--quiet", "-T0", str(builder_disk_in(folder)), str(root))

    async def _source(self, module: pins.GoModule) -> str:
        fetched = json.loads(await self._run("/", "go", "mod", "download", "-json", f"{module.path}@{module.version}"))
        if fetched["Sum"] != module.checksum:
            raise HostError(
                f"{module.path} {module.version} has the checksum {fetched['Sum']}, and {module.checksum} is pinned.",
                "Unless you have just moved the pin, do not trust this Go module proxy.",
            )
        return str(fetched["Dir"])

    async def _run(self, folder: str, *argv: str) -> str:
        return await run([*self._inside, "env", f"--chdir={folder}", *argv], "A pinned tool could not be built", _FIX)
