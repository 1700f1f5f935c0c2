"""Kubernetes and etcd from conda-forge, containerd from Debian, and the two images that the test cluster runs."""

import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import stockade
from tests.wardens import TOOLS_HOME

PREFIX = Path("/var/tmp/stockade-tests-kubernetes")
DEBIAN = PREFIX / "debian"
PATH = f"{PREFIX}/bin:{DEBIAN}/usr/bin:{DEBIAN}/usr/sbin:/usr/sbin:/usr/bin"
IMAGE, PAUSE_IMAGE = "stockade.test/stockade:test", "stockade.test/pause:test"
# Building deploy/Dockerfile takes minutes, so as a rule a container is lent this machine's Python and this checkout.
LENT = ("/usr", sys.prefix, str(Path(stockade.__file__).parents[1]), str(TOOLS_HOME.tools))
_PACKAGES = ("kubernetes-server", "kubernetes-node", "kubernetes-client", "kubernetes-helm", "etcd")
_PAUSE = """
#include <signal.h>
#include <unistd.h>
int main(void) { signal(SIGCHLD, SIG_IGN); signal(SIGTERM, _exit); for (;;) pause(); }
"""


def why_not():
    if os.geteuid() != 0:
        return "a cluster needs root"
    if Path("/sys/fs/cgroup/cgroup.controllers").exists():
        return "the test cluster's guards are written for cgroup v1"
    if not (PREFIX / "bin/kubelet").exists() and not shutil.which("micromamba"):
        return "Kubernetes comes from conda-forge, by micromamba"
    return None


def fetch():
    """Nothing is installed, since Debian would then start containerd at the next boot."""
    if not (PREFIX / "bin/kubelet").exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", PREFIX, "-c", "conda-forge", *_PACKAGES], check=True)
    if DEBIAN.exists():
        return
    with tempfile.TemporaryDirectory(dir=PREFIX) as folder:
        download = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", "download"]
        download += ["containerd", "containernetworking-plugins", "runc"]
        if subprocess.run(download, cwd=folder).returncode:
            subprocess.run(["apt-get", "-qq", "update"], check=True)
            subprocess.run(download, cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, f"{folder}/tree"], check=True)
        compile_pause = ["gcc", "-static", "-Os", "-xc", "-o", f"{folder}/tree/pause", "-"]
        subprocess.run(compile_pause, input=_PAUSE, text=True, check=True)
        os.rename(f"{folder}/tree", DEBIAN)


def lent_image() -> bytes:
    files = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")} | {
        "opt/stockade/bin/stockade": f'#!/bin/sh\nexec {sys.executable} -P -m stockade "$@"\n'.encode(),
        "etc/passwd": b"root:x:0:0::/root:/bin/sh\nstockade:x:61700:61700::/:/bin/sh\n",
        "etc/group": b"root:x:0:\nstockade:x:61700:\n",
        "tmp": None,
        "var/tmp": None,
        "root": None,
    }
    return _saved(IMAGE, files, {"Env": ["PATH=/opt/stockade/bin:/usr/sbin:/usr/bin"]})


def pause_image() -> bytes:
    return _saved(PAUSE_IMAGE, {"pause": (DEBIAN / "pause").read_bytes()}, {"Entrypoint": ["/pause"]})


def _saved(name, files, settings) -> bytes:
    """As `docker save` writes it."""
    digest = f"sha256:{hashlib.sha256(layer := _tar(files)).hexdigest()}"
    return _tar({"layer.tar": layer} | described(name, settings, {"layer.tar": digest}))


def described(name, settings, digests) -> dict[str, bytes]:
    """The files of a saved image other than its layers, whose `digests` are by their file names."""
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    layers = {"type": "layers", "diff_ids": list(digests.values())}
    about = {"architecture": architecture, "os": "linux", "config": settings, "rootfs": layers}
    manifest = [{"Config": "about.json", "RepoTags": [name], "Layers": list(digests)}]
    return {"about.json": json.dumps(about).encode(), "manifest.json": json.dumps(manifest).encode()}


def _tar(files) -> bytes:
    """Bytes are a file, text is a link's target, and None is a folder that anyone may write to."""
    with tarfile.open(fileobj=(made := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if content is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o1777
            elif isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
            else:
                member.mode, member.size = 0o755, len(content)
            tar.addfile(member, io.BytesIO(content) if member.size else None)
    return made.getvalue()
