import base64
import json
import socket
import subprocess
from types import SimpleNamespace

import anyio
import pytest

from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.inputs.images.pull import ensure_image
from stockade.wire.images import AliasImage
from tests.images.samples import Contents, oci_layout
from tests.wardens import wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def registry(bare_home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        host = f"127.0.0.1:{spare.getsockname()[1]}"
    subprocess.run(["htpasswd", "-Bbc", folder / "users", "reader", "sesame"], check=True)
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": host},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "users")}},
    }
    (folder / "settings.yaml").write_text(json.dumps(settings))
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(["docker-registry", "serve", folder / "settings.yaml"], stdout=log, stderr=log)
    try:
        wait_until(lambda: "listening on" in (folder / "log").read_text())
        layout = oci_layout(folder / "layout", [{"a": b"first"}, {"b": b"second"}], {"Cmd": ["run"]})
        push = ["skopeo", "copy", "-q", "--dest-tls-verify=false", "--dest-creds=reader:sesame", "--format=v2s2"]
        subprocess.run([*push, f"--digestfile={folder}/digest", f"oci:{layout}", f"docker://{host}/app:1"], check=True)
        yield SimpleNamespace(host=host, digest=(folder / "digest").read_text(), log=folder / "log")
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def log_in(registry, tmp_path, monkeypatch):
    """As `docker login` leaves it."""
    for name in ("HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "DOCKER_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))

    def write(password):
        entry = {"auth": base64.b64encode(f"reader:{password}".encode()).decode()}
        (tmp_path / "config.json").write_text(json.dumps({"auths": {registry.host: entry}}))

    return write


async def test_a_pull_needs_the_right_password_and_callers_share_it(registry, log_in, capsys):
    name = f"{registry.host}/app:1"
    with pytest.raises(InputError, match="not in the store"):
        await ensure_image(name, pull=False)
    log_in("wrong")
    with pytest.raises(InputError, match="could not be pulled") as caught:
        await ensure_image(name)
    assert f"skopeo login {registry.host}" in caught.value.fix
    log_in("sesame")
    capsys.readouterr()
    async with anyio.create_task_group() as group:
        for _ in range(8):
            group.start_soon(ensure_image, name)
    assert capsys.readouterr().err.count("Pulling") == 1
    contents = Contents(name)
    assert (contents.text("a"), contents.text("b"), contents.image.config.command) == ("first", "second", ("run",))
    assert registry.digest in contents.image.record.origin


async def test_an_alias_pulls_its_target_by_digest(registry, log_in):
    log_in("sesame")
    pinned = f"{registry.host}/app@{registry.digest}"
    await ask(AliasImage(name="wanted", target=pinned))
    assert Contents(await ensure_image("wanted")).image.substitutions == {"wanted:latest": pinned}
    with pytest.raises(InputError, match="manifest unknown"):
        await ensure_image(f"{registry.host}/app@sha256:{'0' * 64}")
