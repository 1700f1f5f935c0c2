import gzip
import os
import shutil
import struct
import subprocess
import sys
import tarfile

import pytest
import zstandard

from stockade.errors import InputError
from stockade.images.store import Store
from stockade.inputs.images.pull import import_image
from stockade.spec.document import parse
from stockade.spec.policy.policy import Policy
from tests.images.samples import Contents, leftovers, oci_layout, tar_of
from tests.surface.keys import pinned

pytestmark = pytest.mark.anyio

NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode()
FILES = {
    "sudo": {"data": b"program", "mode": 0o4755, "mtime": 1_000_000},
    "again": {"type": tarfile.LNKTYPE, "linkname": "sudo", "mode": 0o4755, "mtime": 1_000_000},
    "ping": {"data": b"program", "pax_headers": {"SCHILY.xattr.security.capability": NET_RAW}},
    "mine": {"data": b"secret", "mode": 0o600, "uid": 1000, "gid": 65534},
    "link": {"type": tarfile.SYMTYPE, "linkname": "/etc/passwd"},
    "dev": {"type": tarfile.DIRTYPE, "mode": 0o755},
    "dev/null": {"type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3},
}
LAYERS = [FILES | {"gone": b"", "old/a": b""}, {".wh.gone": b"", "old/.wh..wh..opq": b"", "old/b": b""}]
SETTINGS = {"Env": ["A=1"], "Cmd": ["run"], "User": "agent", "WorkingDir": "/app"}


def assert_faithful(contents):
    sudo, mine = (contents.members[name] for name in ("sudo", "mine"))
    assert (sudo.mode, sudo.uid, sudo.mtime) == (0o4755, 0, 1_000_000)
    assert sudo.islnk() or contents.members["again"].islnk()
    assert (mine.mode, mine.uid, mine.gid, contents.text("mine")) == (0o600, 1000, 65534, "secret")
    assert contents.members["ping"].pax_headers["SCHILY.xattr.security.capability"] == NET_RAW
    assert contents.members["link"].linkname == "/etc/passwd"
    assert not any(member.ischr() for member in contents.members.values())


async def test_a_tar_and_a_directory_keep_owners_modes_and_capabilities_and_give_one_digest(bare_home, tmp_path):
    (tmp_path / "root.tgz").write_bytes(gzip.compress(tar_of(FILES)))
    (tmp_path / "root").mkdir()
    subprocess.run(
        ["tar", "-xf", "../root.tgz", "--xattrs-include=*", "--exclude=null"], cwd=tmp_path / "root", check=True
    )
    packed, loose = await import_image("packed", tmp_path / "root.tgz"), await import_image("loose", tmp_path / "root")
    assert_faithful(Contents("packed"))
    assert packed.digest == loose.digest
    assert leftovers(bare_home) == []


@pytest.mark.parametrize("form", ["oci", "oci-archive", "docker-archive"])
async def test_layers_are_applied_in_order_and_settings_kept(bare_home, tmp_path, form):
    layout = oci_layout(tmp_path / "layout", LAYERS, SETTINGS)
    zstd = ["--dest-compress-format=zstd"] if form == "oci-archive" else []
    subprocess.run(
        ["skopeo", "copy", "-q", "--insecure-policy", *zstd, f"oci:{layout}", f"{form}:{tmp_path}/image"], check=True
    )
    await import_image(form, tmp_path / "image")
    contents = Contents(form)
    assert_faithful(contents)
    assert {"gone", "old/a", "old/b"} & contents.members.keys() == {"old/b"}
    config = contents.image.config
    assert (config.env, config.command, config.user, config.working_dir) == (("A=1",), ("run",), "agent", "/app")


async def test_paths_that_point_outside_write_nothing_on_the_host(bare_home, tmp_path):
    (target := tmp_path / "host").mkdir(0o777)
    members = {"link": {"type": tarfile.SYMTYPE, "linkname": str(target)}, "link/a": b"a", f"{target}/b": b"b"}
    await import_image("strays", oci_layout(tmp_path / "layout", [members], {}))
    assert [Contents("strays").text(f"{str(target)[1:]}/{name}") for name in "ab"] == ["a", "b"]
    assert list(target.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(lambda: b"", "could not be unpacked", id="empty"),
        pytest.param(lambda: b"FROM debian\n" * 100, "does not look like a tar", id="text"),
        pytest.param(lambda: tar_of({"big": bytes(9000)})[:5000], "Unexpected EOF", id="cut short"),
        pytest.param(lambda: tar_of({"a": b"1", "b": b"2"})[:1024], "cut short", id="cut between files"),
        pytest.param(lambda: gzip.compress(tar_of({"a": b"1"}))[:-4], "ended before", id="cut gzip"),
        pytest.param(lambda: zstandard.compress(tar_of({"a": b"1"}))[:-4], "to the end", id="cut zstd"),
        pytest.param(lambda: tar_of({"far": {"uid": 1 << 31}}), "owner is above 2147483646", id="high owner"),
        pytest.param(lambda: gzip.compress(tar_of({"big": b"1" * (40 << 20)})), "within 16 MiB", id="too large"),
    ],
)
async def test_a_bad_archive_gives_its_cause_and_leaves_nothing(bare_home, tmp_path, content, cause):
    (path := tmp_path / "bad.tar").write_bytes(content())
    with pytest.raises(InputError, match=cause) as caught:
        await import_image("bad", path, policy=parse(Policy, {"build": {"budgets": {"disk": "16MiB"}}}, "the test"))
    assert str(path) in caught.value.message
    assert (Store(bare_home).find("bad"), leftovers(bare_home)) == (None, [])


async def test_an_image_for_another_processor_or_with_a_changed_layer_is_refused(bare_home, tmp_path):
    with pytest.raises(InputError, match="is for linux/s390x"):
        await import_image("bad", oci_layout(tmp_path / "foreign", [{"a": b""}], {}, "s390x"))
    layout = oci_layout(tmp_path / "changed", [{"a": b"1"}], {})
    layer = next(blob for blob in layout.glob("blobs/*/*") if blob.read_bytes().startswith(b"\x1f\x8b"))
    layer.write_bytes(gzip.compress(tar_of({"a": b"2"})))
    with pytest.raises(InputError, match=r"(?i)digest"):
        await import_image("bad", layout)


def test_the_commands_import_alias_list_and_remove(bare_home, tmp_path):
    def image(*words):
        return subprocess.run([sys.executable, "-m", "stockade", "image", *words], capture_output=True, text=True)

    (path := tmp_path / "\x1b[2J.tar").write_bytes(tar_of({"a": b""}))
    digest = pinned("image", image("import", "mine", str(path), "--json").stdout)["digest"]
    pinned("image alias", image("alias", "python:*", "mine", "--json").stdout)
    pinned("image list", image("list", "--json").stdout)
    assert pinned("image prune", image("prune", "--unused-for", "30d", "--json").stdout)["removed"] == []
    assert "expected a size" in image("prune", "--keep", "much").stderr
    listed = image("list").stdout
    assert digest[:19] in listed and "python:*" in listed and "\x1b" not in listed
    refused = image("remove", "python:*", "mine", "mine")
    assert refused.stdout == "Removed the alias python:*\nRemoved the image mine\n"
    assert (refused.returncode, "No image or alias is called mine:latest" in refused.stderr) == (2, True)


@pytest.mark.skipif(not (os.environ.get("DOCKER_HOST") and shutil.which("docker")), reason="DOCKER_HOST is not set")
async def test_an_image_comes_from_a_docker_daemon(bare_home):
    name = f"stockade-test-{os.getpid()}"
    subprocess.run(["docker", "import", "--change", "ENV A=1", "-", name], input=tar_of(FILES), check=True)
    try:
        await import_image("saved", f"docker-daemon:{name}")
    finally:
        subprocess.run(["docker", "rmi", name], check=True)
    assert_faithful(contents := Contents("saved"))
    assert contents.image.config.env == ("A=1",)
    with pytest.raises(InputError, match="could not be read"):
        await import_image("saved", f"docker-daemon:{name}")
