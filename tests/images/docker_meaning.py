"""Builds a case of `dockerfile_cases` with either builder, and describes both results in the same words."""

import hashlib
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import anyio

from stockade.inputs.dockerfile.build import build_image
from stockade.spec.document import parse
from stockade.spec.policy.policy import Policy
from tests.images.dockerfile_cases import ARGS, CASES, add_bundles, add_marked_files, fill, named_contexts
from tests.images.samples import Contents, shell_tree

RESULTS = Path(__file__).with_name("docker_results.json")
# A runtime leaves these behind as places to mount on, and every container covers them.
MOUNT_POINTS = {"proc", "sys", "dev", "."}
# Docker has itself changed these. Since 28.1, `--chmod` applies to the folders that COPY makes (tonistiigi/fsutil#228).
# And only its containerd image store does `--link`: the older store makes a plain copy, and leaves a folder's owner.
BEFORE_DOCKER_28_1 = {"copy": {"owned": "5 755 1000:1000 ", "owned/deep": "5 755 1000:1000 "}}
WITHOUT_CONTAINERD = {"copy": {"linked": "5 755 0:0 "}}
_ATTRIBUTE = "SCHILY.xattr."


def tiny_tree(folder):
    """The files of the image `tiny`, which each builder must have been given."""
    shell_tree(folder, "cp", "ln", "mkfifo", "mv", "setcap").chmod(0o755)
    return folder


def context_for(case, folder):
    fill(folder)
    if case == "add":
        add_bundles(folder)
    if case == "attributes":
        add_marked_files(folder)
    (folder / "Dockerfile").write_text(CASES[case].lstrip("\n"))
    return folder


def describe(archive, config, tiny):
    """What differs from the base, in words that are the same on every host."""
    known = {path.read_bytes(): f"the base's {path.name}" for path in sorted(tiny.rglob("*")) if not path.is_dir()}
    members = {member.name.removeprefix("./"): member for member in archive}
    names = {}
    for name, member in members.items():
        names.setdefault(member.linkname.removeprefix("./") if member.islnk() else name, []).append(name)
    files = {}
    for first, same in names.items():
        member = members[first]
        content = archive.extractfile(member).read() if member.isreg() else b""
        text = known.get(content) or (content.decode() if len(content) < 500 else hashlib.sha256(content).hexdigest())
        facts = [f"{member.type.decode()} {member.mode & 0o7777:o} {member.uid}:{member.gid}", member.linkname or text]
        facts += [
            f"{key.removeprefix(_ATTRIBUTE)}={value.encode(errors='surrogateescape').hex()}"
            for key, value in sorted(member.pax_headers.items())
            if key.startswith(_ATTRIBUTE) and key != f"{_ATTRIBUTE}security.selinux"
        ]
        for name in same:
            if name not in MOUNT_POINTS and not os.path.lexists(tiny / name):
                files[name] = " ".join(facts + [f"also {other}" for other in sorted(same) if other != name])
    lacks = [] if "bin/bash" not in members else [p.name for p in tiny.glob("bin/*") if f"bin/{p.name}" not in members]
    return {"files": files, "lacks": lacks, "settings": {key: value for key, value in config.items() if value}}


def by_stockade(case, folder, tiny, isolation):
    policy = parse(Policy, {"isolation": "gvisor", "build": {"isolation": isolation}}, "the test")
    context, named = context_for(case, folder), named_contexts(case, folder)
    built = Contents(anyio.run(lambda: build_image(context, args=ARGS, policy=policy, contexts=named, cache=False)))
    return describe(built.archive, built.image.record.docker_config, tiny)


def by_docker(folder, tiny):
    """Every case's result."""
    tree = subprocess.check_output(["tar", "-cC", tiny, "."])
    subprocess.run(["docker", "import", "-", "tiny"], input=tree, stdout=subprocess.DEVNULL, check=True)
    try:
        return {case: _one_by_docker(case, folder / case, tiny) for case in CASES}
    finally:
        subprocess.check_output(["docker", "rmi", "tiny"])


def known_differences():
    """By case, the files that this Docker engine is known to make otherwise than a current one does."""
    engine = json.loads(subprocess.check_output(["docker", "info", "--format=json"]))
    is_old = [int(part) for part in engine["ServerVersion"].split(".")[:2]] < [28, 1]
    tables = [BEFORE_DOCKER_28_1] * is_old + [WITHOUT_CONTAINERD] * (engine["Driver"] == "overlay2")
    return {case: {name: text for table in tables for name, text in table.get(case, {}).items()} for case in CASES}


def _one_by_docker(case, context, tiny):
    context.mkdir(parents=True)
    # That engine has no route to fetch a front end, so it uses its own.
    text = (dockerfile := context_for(case, context) / "Dockerfile").read_text()
    dockerfile.write_text(text.removeprefix("# syntax=docker/dockerfile:1\n"))
    build = ["docker", "buildx", "build", "-q", *(f"--build-arg={k}={v}" for k, v in ARGS.items())]
    for name, given in named_contexts(case, context).items():
        build.append(f"--build-context={name}={given if isinstance(given, Path) else f'docker-image://{given}'}")
    subprocess.check_output([*build, "--no-cache", "--tag=tiny-case", context])
    [image] = json.loads(subprocess.check_output(["docker", "image", "inspect", "tiny-case"]))
    # `docker export` would add a container's own files, so the kernel is asked, as it is of a stored image.
    if layers := (image.get("GraphDriver") or {}).get("Data"):
        lower = ":".join(filter(None, [layers["UpperDir"], layers.get("LowerDir"), "/mnt"]))
        script = 'mount -t tmpfs none /mnt; mount -t overlay -o "lowerdir=$0" none /run; tar -cC /run --xattrs .'
        packed = subprocess.check_output(["unshare", "--mount", "sh", "-ec", script, lower])
    else:  # containerd's image store names no folders
        packed = subprocess.check_output([*build, "--output=type=tar,dest=-", context])
    subprocess.check_output(["docker", "rmi", "tiny-case"])
    return describe(tarfile.TarFile(fileobj=io.BytesIO(packed)), image["Config"], tiny)
