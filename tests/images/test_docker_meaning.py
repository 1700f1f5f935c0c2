"""The same Dockerfile gives the same files, owners, modes, links, capabilities and settings as under Docker.

docker_results.json holds what Docker's BuildKit made of each case. The slow test asks a real Docker again, and with
RECORD_DOCKER_RESULTS=1 it rewrites that file. It needs PEER_DOCKER_DIR's engine, with buildx.
"""

import hashlib
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import anyio
import pytest

from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.pull import import_image
from stockade.spec.document import parse
from stockade.spec.policy.policy import Policy
from tests.images.dockerfile_cases import ARGS, CASES, add_bundles, fill, named_contexts
from tests.images.samples import Contents, shell_tree

RESULTS = Path(__file__).with_name("docker_results.json")
# A runtime leaves these behind as places to mount on, and every container covers them.
MOUNT_POINTS = {"proc", "sys", "dev", "."}
# The results are Docker 26's. BuildKit has since given `--chmod` to the folders that COPY makes. And Docker's older
# image store takes `--link` for a plain copy, which leaves the owner of a folder that is already there.
SINCE_DOCKER_26 = {"copy": {"owned": "5 640 1000:1000 ", "owned/deep": "5 640 1000:1000 ", "linked": "5 755 5:6 "}}


@pytest.fixture(scope="module")
def tiny(bare_home, tmp_path_factory):
    tree = shell_tree(tmp_path_factory.mktemp("tiny"), "ln", "mkfifo", "mv", "setcap")
    tree.chmod(0o755)
    anyio.run(import_image, "tiny", tree)
    return tree


def context_for(case, folder):
    fill(folder)
    if case == "add":
        add_bundles(folder)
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
        capabilities = member.pax_headers.get("SCHILY.xattr.security.capability", "")
        facts = [f"{member.type.decode()} {member.mode & 0o7777:o} {member.uid}:{member.gid}", member.linkname or text]
        facts += [capabilities.encode(errors="surrogateescape").hex()] if capabilities else []
        for name in same:
            if name not in MOUNT_POINTS and not os.path.lexists(tiny / name):
                files[name] = " ".join(facts + [f"also {other}" for other in sorted(same) if other != name])
    lacks = [] if "bin/bash" not in members else [p.name for p in tiny.glob("bin/*") if f"bin/{p.name}" not in members]
    return {"files": files, "lacks": lacks, "settings": {key: value for key, value in config.items() if value}}


@pytest.mark.parametrize(
    ("case", "isolation"),
    [
        pytest.param(case, isolation, marks=[pytest.mark.slow] * (isolation == "container" and case != "files"))
        for case in CASES
        for isolation in ("gvisor", "container")
    ],
)
def test_a_dockerfile_gives_what_it_gave_under_docker(tiny, tmp_path, case, isolation, capsys):
    policy = parse(Policy, {"isolation": "gvisor", "build": {"isolation": isolation}}, "the test")
    context = context_for(case, tmp_path)
    named = named_contexts(case, context)
    built = Contents(anyio.run(lambda: build_image(context, args=ARGS, policy=policy, contexts=named, cache=False)))
    ours = describe(built.archive, built.image.record.docker_config, tiny)
    dockers = json.loads(RESULTS.read_text())[case]
    if (case, isolation) == ("files", "gvisor"):
        del dockers["files"]["pipe"]  # gVisor keeps a named pipe in memory, so it ends with its step
        assert "makes a named pipe" in capsys.readouterr().err
    dockers["files"] |= SINCE_DOCKER_26.get(case, {})
    for part in dockers:
        assert ours[part] == dockers[part]


@pytest.mark.slow
def test_docker_still_gives_the_recorded_results(tiny, tmp_path):
    if not os.environ.get("PEER_DOCKER_DIR") or subprocess.run(["docker", "buildx", "version"]).returncode:
        pytest.skip("needs a private Docker engine (PEER_DOCKER_DIR) with buildx")
    tree = subprocess.check_output(["tar", "-cC", tiny, "."])
    subprocess.run(["docker", "import", "-", "tiny"], input=tree, check=True)
    results = {}
    for case in CASES:
        (context := tmp_path / case).mkdir()
        # That engine has no route to fetch a front end, so it uses its own.
        text = (dockerfile := context_for(case, context) / "Dockerfile").read_text()
        dockerfile.write_text(text.removeprefix("# syntax=docker/dockerfile:1\n"))
        build = ["docker", "buildx", "build", "--no-cache", *(f"--build-arg={k}={v}" for k, v in ARGS.items()), context]
        for name, given in named_contexts(case, context).items():
            build.append(f"--build-context={name}={given if isinstance(given, Path) else f'docker-image://{given}'}")
        subprocess.run([*build, "--tag=tiny-case"], check=True)
        [image] = json.loads(subprocess.check_output(["docker", "image", "inspect", "tiny-case"]))
        # `docker export` would add a container's own files, so the kernel is asked, as it is of a stored image.
        layers = image["GraphDriver"]["Data"]
        lower = ":".join(filter(None, [layers["UpperDir"], layers.get("LowerDir"), "/mnt"]))
        script = 'mount -t tmpfs none /mnt; mount -t overlay -o "lowerdir=$0" none /run; tar -cC /run --xattrs .'
        packed = subprocess.check_output(["unshare", "--mount", "sh", "-ec", script, lower])
        subprocess.run(["docker", "rmi", "tiny-case"], check=True)
        results[case] = describe(tarfile.TarFile(fileobj=io.BytesIO(packed)), image["Config"], tiny)
    subprocess.run(["docker", "rmi", "tiny"], check=True)
    if os.environ.get("RECORD_DOCKER_RESULTS"):
        RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    assert results == json.loads(RESULTS.read_text())
