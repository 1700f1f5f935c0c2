import base64
import gzip
import http.client
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import anyio
import pytest

from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.inputs.images.downloads import clear_abandoned, download_folder
from stockade.inputs.images.logins import find_helper
from stockade.inputs.images.pull import ensure_image, import_image, pull_image
from stockade.inputs.images.registry import Registry, host_of
from stockade.programme.plans.vetting import DEMO_FOLDER
from stockade.spec.cell.manifests import digest_of_bytes
from stockade.spec.document import read_yaml
from stockade.tools.tree import ARCHITECTURE
from stockade.wire.images import AliasImage, RemoveImage
from tests.images.samples import Contents, oci_layout, tar_of
from tests.surface.keys import pinned
from tests.wardens import wait_until

pytestmark = pytest.mark.anyio


class Front(http.server.SimpleHTTPRequestHandler):
    """Stands before the registry as a rate limiter, and serves the blobs to which the registry redirects."""

    def do_GET(self):
        state = self.server.state
        if not self.path.startswith("/v2/"):
            state.fetched.append(f"sha256:{self.path.split('/')[-2]}")
            super().do_GET()
            return
        if "/manifests/" in self.path and state.refusals > 0:
            state.refusals -= 1
            status, headers = 429, [("Retry-After", "0"), ("Content-Type", "application/json")]
            body = b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "You have reached your pull rate limit."}]}'
        else:
            asking = http.client.HTTPConnection(state.behind)
            asking.putrequest("GET", self.path, skip_host=True, skip_accept_encoding=True)
            for header in self.headers.items():
                asking.putheader(*header)
            asking.endheaders()
            answer = asking.getresponse()
            status, headers, body = answer.status, answer.getheaders(), answer.read()
            asking.close()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def registry(bare_home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        behind = f"127.0.0.1:{spare.getsockname()[1]}"
    front = http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: Front(*given, directory=folder))
    host = f"127.0.0.1:{front.server_port}"
    subprocess.run(["htpasswd", "-Bbc", folder / "users", "reader", "sesame"], check=True)
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "middleware": {"storage": [{"name": "redirect", "options": {"baseurl": f"http://{host}"}}]},
        "http": {"addr": behind},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "users")}},
        "compatibility": {"schema1": {"enabled": True}},
    }
    (folder / "settings.yaml").write_text(json.dumps(settings))

    def push(layout, name, *options):
        argv = ["skopeo", "copy", "-q", "--insecure-policy", *options]
        argv += ["--dest-tls-verify=false", "--dest-creds=reader:sesame"]
        subprocess.run(
            [*argv, f"--digestfile={folder}/digest", f"oci:{layout}", f"docker://{behind}/{name}"], check=True
        )
        return (folder / "digest").read_text()

    front.state = state = SimpleNamespace(host=host, behind=behind, push=push, fetched=[], refusals=0)
    threading.Thread(target=front.serve_forever, daemon=True).start()
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(["docker-registry", "serve", folder / "settings.yaml"], stdout=log, stderr=log)
    try:
        wait_until(lambda: "listening on" in (folder / "log").read_text())
        layout = oci_layout(folder / "layout", [{"a": b"first"}, {"b": b"second"}], {"Cmd": ["run"]})
        state.digest = push(layout, "app:1", "--format=v2s2")
        yield state
    finally:
        server.terminate()
        server.wait()
        front.shutdown()
        front.server_close()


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
    target = f"{registry.host}/app@{registry.digest}"
    await ask(AliasImage(name="wanted", target=target))
    assert Contents(await ensure_image("wanted")).image.substitutions == {"wanted:latest": target}
    with pytest.raises(InputError, match="manifest unknown"):
        await ensure_image(f"{registry.host}/app@sha256:{'0' * 64}")


def blob_of(layer):
    return digest_of_bytes(gzip.compress(tar_of(layer), mtime=0))


async def test_pulls_that_start_together_fetch_their_base_once(registry, log_in, tmp_path):
    log_in("sesame")
    base, owns = {"base": b"shared"}, [{"own": b"%d" % number} for number in range(3)]
    for number, own in enumerate(owns):
        registry.push(oci_layout(tmp_path / str(number), [base, own], {}), f"family:{number}")
    registry.fetched.clear()
    async with anyio.create_task_group() as group:
        for number in range(3):
            group.start_soon(ensure_image, f"{registry.host}/family:{number}")
    await pull_image(f"{registry.host}/family:0")
    assert [registry.fetched.count(blob_of(layer)) for layer in (base, *owns)] == [1, 1, 1, 1]
    contents = Contents(f"{registry.host}/family:2")
    assert (contents.text("base"), contents.text("own")) == ("shared", "2")


async def test_an_index_of_zstd_layers_gives_this_hosts_image_verified_against_the_pin(registry, log_in, tmp_path):
    log_in("sesame")
    both, manifests = tmp_path / "both", []
    for architecture in ("s390x", ARCHITECTURE):
        layout = oci_layout(tmp_path / architecture, [{"for": architecture.encode()}], {}, architecture)
        [entry] = json.loads((layout / "index.json").read_text())["manifests"]
        manifests.append(entry | {"platform": {"os": "linux", "architecture": architecture}})
        subprocess.run(["cp", "-rT", layout, both], check=True)
    kind = "application/vnd.oci.image.index.v1+json"
    index = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": manifests}).encode()
    (both / "blobs/sha256" / digest_of_bytes(index)[7:]).write_bytes(index)
    entry = {"mediaType": kind, "digest": digest_of_bytes(index), "size": len(index)}
    (both / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
    digest = registry.push(both, "many:1", "--all", "--dest-compress-format=zstd")
    registry.fetched.clear()
    contents = Contents(await ensure_image(f"{registry.host}/many@{digest}"))
    assert (contents.text("for"), contents.image.substitutions) == (ARCHITECTURE, {})
    assert len(set(registry.fetched)) == 2 and blob_of({"for": ARCHITECTURE.encode()}) not in registry.fetched


@pytest.mark.parametrize("form", ["v2s2", "v2s1"])
async def test_dockers_own_formats_keep_their_settings(registry, log_in, tmp_path, form):
    log_in("sesame")
    registry.push(oci_layout(tmp_path / "layout", [{"a": form.encode()}], {"User": "me"}), form, f"--format={form}")
    contents = Contents(await ensure_image(f"{registry.host}/{form}"))
    assert (contents.text("a"), contents.image.config.user) == (form, "me")


@pytest.mark.parametrize(("setting", "form"), [("credHelpers", "{}"), ("credsStore", "https://{}/v1/")])
async def test_a_credential_helper_is_asked(registry, log_in, tmp_path, monkeypatch, setting, form):
    server = form.format(registry.host)
    named = {server: "test"} if setting == "credHelpers" else "test"
    (tmp_path / "config.json").write_text(json.dumps({"auths": {server: {}}, setting: named}))
    with pytest.raises(InputError) as caught:
        await pull_image(f"{registry.host}/app:1")
    assert "credential helper" in caught.value.fix
    (helper := tmp_path / "docker-credential-test").write_text(
        f"""#!/bin/sh\n[ "$(cat)" = {server} ] && echo '{{"Username": "reader", "Secret": "sesame"}}'\n"""
    )
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert registry.digest in (await pull_image(f"{registry.host}/app:1")).origin


HUB = "https://index.docker.io/v1/"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"auths": {f"{HUB}access-token": {}, HUB: {}}, "credsStore": "pass"}, ("pass", HUB)),
        ({"auths": {HUB: {}}, "credsStore": "pass", "credHelpers": {HUB: "own"}}, ("own", HUB)),
        ({"auths": {HUB: {"auth": "YTpi"}}, "credsStore": "pass"}, None),
        ({"auths": {"other.example.test": {}}, "credsStore": "pass"}, None),
        ({"auths": {HUB: {}}}, None),
        ([], None),
    ],
)
def test_docker_hubs_login_is_found_under_the_address_that_docker_gives_it(tmp_path, monkeypatch, settings, expected):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert find_helper(host_of("debian:12")) == expected


async def test_a_pull_fetches_the_base_after_all_if_it_is_removed_meanwhile(registry, log_in, tmp_path, monkeypatch):
    log_in("sesame")
    base = {"base": b"fleeting"}
    await import_image("fleeting", oci_layout(tmp_path / "base", [base], {}))
    registry.push(oci_layout(tmp_path / "whole", [base, {"own": b"late"}], {}), "late:1")
    download = Registry.download

    async def download_and_remove(*given):
        await download(*given)
        monkeypatch.setattr(Registry, "download", download)
        assert blob_of(base) not in registry.fetched
        await ask(RemoveImage(reference="fleeting"))

    monkeypatch.setattr(Registry, "download", download_and_remove)
    assert Contents(await ensure_image(f"{registry.host}/late:1")).text("base") == "fleeting"


def test_a_killed_pulls_download_is_cleared_and_a_live_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = """import os
from stockade.inputs.images.downloads import download_folder
with download_folder() as folder:
    (folder / "blob").touch()
    os.kill(os.getpid(), 9)"""
    with download_folder() as live:
        (live / "blob").touch()
        subprocess.run([sys.executable, "-c", script])
        assert len(list(tmp_path.glob("*/blob"))) == 2
        clear_abandoned()
        assert list(tmp_path.glob("*/blob")) == [live / "blob"]


async def test_a_short_rate_limit_is_waited_out_and_a_lasting_one_is_named(registry, log_in, monkeypatch):
    log_in("sesame")
    monkeypatch.setattr(registry, "refusals", 2)
    await pull_image(f"{registry.host}/app:1")
    assert registry.refusals == 0
    registry.refusals = 1000
    with pytest.raises(InputError, match="pull rate limit") as caught:
        await pull_image(f"{registry.host}/app:1")
    assert "limits how often" in caught.value.fix


TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def each_its_own(tags):
    samples = [Sample("?", id=tag, metadata={"tag": tag}) for tag in tags]
    return Task(samples, sandbox=("docker", "compose.yaml"))
"""


def test_one_command_stocks_each_samples_image_and_names_those_that_fail(registry, log_in, tmp_path):
    log_in("sesame")
    for tag in "ab":
        registry.push(oci_layout(tmp_path / tag, [{"tag": tag.encode()}], {}), f"sample:{tag}")
    (tmp_path / "task.py").write_text(TASK)
    image = f"{registry.host}/sample:${{SAMPLE_METADATA_TAG}}"
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"default": {"image": image, "command": "run"}}}))

    def stock(*words):
        argv = [sys.executable, "-m", "stockade", "image", "stock", *words, "--json"]
        done = subprocess.run(argv, cwd=tmp_path, stdout=subprocess.PIPE)
        return done.returncode, pinned("image stock", done.stdout)

    plan = read_yaml(DEMO_FOLDER / "plan.yaml")
    plan["evaluation"] |= {"task": "task.py", "task_args": {"tags": ["a", "absent"]}, "samples": ["a"]}
    (tmp_path / "plan.yaml").write_text(json.dumps(plan))
    status, found = stock("plan.yaml")
    assert (status, list(found["images"])) == (0, [f"{registry.host}/sample:a"])
    status, found = stock("task.py", "-T", "tags=absent,a,b")
    assert (status, len(found["images"]), [each["samples"] for each in found["failures"]]) == (2, 2, [["absent"]])
    assert Contents(f"{registry.host}/sample:b").text("tag") == "b"
