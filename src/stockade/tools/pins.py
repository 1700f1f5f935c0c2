"""Which tools Stockade is tested with. To move a pin, edit it here and run `scripts/test`."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from stockade.tools import gvisor_fixes


@dataclass(frozen=True)
class GoModule:
    path: str
    version: str
    checksum: str  # the `Sum` that `go mod download -json PATH@VERSION` prints; it covers the module's own go.sum


GO = "go1.27.3"  # the go command checks a toolchain against Go's signed checksum database
GVISOR = GoModule(
    "gvisor.dev/gvisor", "v0.0.0-20261203234649-79e94b173005", "h1:UB7BjhvxLhMJ5tJnSIZvt4OlcQriSEV1LICkQB7H2yE="
)
RUNC = GoModule("github.com/opencontainers/runc", "v1.5.3", "h1:y3GUIW7J0Gxd+tCFfWR6L1YDnhHiNR1BGRx1J50+VnA=")
BUILDKIT = GoModule("github.com/moby/buildkit", "v0.35.1", "h1:5eMfbpfMFsznXL18kdc8JgxbnHtZsXptuRjzgTvyk3A=")
# Our own program round BuildKit, which is compiled inside its module.
BUILDER_SOURCES = {path.name: path.read_text() for path in sorted(Path(__file__).with_name("builder").glob("*.go"))}

# All the rest comes from this release's signed archive, with its security updates.
DEBIAN = "trixie"
TOOL_PACKAGES = (
    # Cells
    "bubblewrap", "e2fsprogs", "iproute2", "mount", "nftables",
    # Images. skopeo's package wants a network stack, which is never run, and netavark is the smallest.
    "erofs-utils", "netavark", "skopeo", "zstd",
    # The guest
    "kmod", "lz4", "python3", "xz-utils",
    # Making the other tools
    "gcc", "golang-go", "libc6-dev", "libseccomp-dev", "mmdebstrap", "pkgconf",
)  # fmt: skip
GUEST_PACKAGES = ("busybox-static", "iproute2", "kmod", "libseccomp2", "mount", "nftables", "python3", "util-linux")
IMAGE_PACKAGES = (
    "adduser", "ca-certificates", "curl", "iproute2", "netbase", "procps", "python3", "python3-pip", "python3-venv",
)  # fmt: skip

_RECIPES = 2  # raise it when the same pins would make other files


def digest(part: str) -> str:
    """Changes when the part of the tools called `debian`, `runsc`, `runc` or `buildkit` must be made again."""
    inputs = {
        "debian": (DEBIAN, TOOL_PACKAGES, GUEST_PACKAGES, IMAGE_PACKAGES),
        "runsc": (GO, GVISOR, gvisor_fixes.FIXES, gvisor_fixes.NEW_FILES, gvisor_fixes.REVISION),
        "runc": (GO, RUNC),
        "buildkit": (GO, BUILDKIT, BUILDER_SOURCES),
    }
    return hashlib.sha256(repr((_RECIPES, inputs[part])).encode()).hexdigest()[:16]


def version(program: str) -> str:
    """What the pinned `runsc`, `runc` or `buildkit` calls itself."""
    if module := {"runc": RUNC, "buildkit": BUILDKIT}.get(program):
        return module.version.removeprefix("v")
    _, committed, commit = GVISOR.version.split("-")
    return f"release-{committed[:8]}.0-{commit}+stockade.{gvisor_fixes.REVISION}"
