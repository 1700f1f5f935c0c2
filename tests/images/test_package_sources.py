"""One line of policy opens the host's own package sources, and an error names the real cure."""

import functools
import http.server
import os
import re
import socket
import threading
import zipfile

import pytest
import yaml

import stockade
from stockade.errors import InputError
from stockade.inputs import package_sources
from stockade.inputs.dockerfile import recent_sources
from stockade.inputs.dockerfile.build import build_image
from stockade.spec.document import parse
from stockade.spec.names import NOT_LISTED
from stockade.spec.policy.egress import Egress
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.policy_files import PackageSources
from stockade.warden.build_traffic import Refused, cure

INSTALL = "pip install --no-deps --no-compile --retries=0 --disable-pip-version-check --target=/%s planted"


@pytest.fixture
def private_index(tmp_path, monkeypatch):
    """This host's pip is set up to use a cache on loopback, and it has no other package manager."""
    (folder := tmp_path / "simple/planted").mkdir(parents=True)
    with zipfile.ZipFile(folder / "planted-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("planted.py", "")
        wheel.writestr("planted-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
        wheel.writestr("planted-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("planted-1.dist-info/RECORD", "")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = http://localhost:{server.server_port}/simple\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        monkeypatch.delenv("PIP_INDEX_URL", raising=False)
        monkeypatch.setattr(
            package_sources, "_QUESTIONS", {"PIP_INDEX_URL": package_sources._QUESTIONS["PIP_INDEX_URL"]}
        )
        package_sources.host_package_sources.cache_clear()
        yield
        package_sources.host_package_sources.cache_clear()
        server.shutdown()


@pytest.mark.anyio
async def test_one_line_lets_a_build_and_a_cell_use_the_hosts_private_cache(home, private_index, tmp_path):
    door = {"egress": {"package_sources": True}}
    policy = parse(Policy, {"isolation": "gvisor", "build": door}, "the test")
    text = f"FROM stockade/default\nRUN {INSTALL % 'built'}\n"
    image = await build_image(tmp_path, text, policy=policy, cache=False)
    async with stockade.open_run({"isolation": "container", **door}) as run, run.cell(image) as cell:
        done = await cell.exec(["sh", "-c", f"{INSTALL % 'live'} && ls /built/planted.py /live/planted.py"])
        assert done.returncode == 0, done.stderr
        assert (await cell.exec(["getent", "hosts", "other.example.test"])).returncode
    async with stockade.open_run({"isolation": "container"}) as run, run.cell(image) as cell:
        assert b"package-source" not in (await cell.exec(["env"])).stdout


def test_builds_reuse_the_hosts_answer_until_its_settings_change(tmp_path, monkeypatch):
    answers = (PackageSources(allow=(f"index-{number}.test:443",)) for number in range(9))
    monkeypatch.setattr(recent_sources, "host_package_sources", lambda: next(answers))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    seen = [recent_sources.recent_package_sources(reuse) for reuse in (True, True, False)]
    for change in (
        (tmp_path / "pip.conf").touch,
        lambda: monkeypatch.setenv("GOPROXY", "http://other.test"),
        lambda: os.utime(tmp_path / "stockade/package-sources.json", (0, 0)),
        lambda: (tmp_path / "stockade/package-sources.json").write_text("{"),
    ):
        change()
        seen.append(recent_sources.recent_package_sources(True))
    assert "".join(sources.allow[0][6] for sources in seen) == "0012345"


def test_a_private_source_is_pinned_and_one_with_a_password_or_on_the_link_is_left_out(monkeypatch, capsys):
    answers = {"public.test": "8.8.8.8", "cache.test": "10.0.0.5", "link.test": "169.254.0.9", "login.test": "10.0.0.6"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *_, **__: [(0, 0, 0, "", (answers[name], 0))])
    addresses = ["http://public.test/debian", "http://cache.test:3142/", "http://link.test/"]
    found = package_sources.sources_at(addresses, {"PIP_INDEX_URL": ["https://me:secret@login.test/simple"]})
    assert found.allow == ("public.test:80", "public.test:443", "cache.test:3142")
    assert (found.hosts, found.environment) == ({"cache.test": "10.0.0.5"}, {})
    said = capsys.readouterr().err
    assert "link.test" in said and "login.test" in said and "secret" not in said


def test_a_host_policy_bounds_the_sources_that_a_client_names():
    asked, named = Egress(package_sources=True), (["listed.test:80", "other.test:80"], {"listed.test": "127.0.0.1"})
    free = asked.with_sources(*named, None)
    assert ([entry.to for entry in free.allow], free.hosts) == named
    ceiling = parse(Egress, {"allow": ["listed.test:80"], "package_sources": True}, "the test")
    held = asked.within(ceiling).with_sources(*named, ceiling)
    assert ([entry.to for entry in held.allow], held.hosts) == (["listed.test:80"], {})
    with pytest.raises(InputError, match="does not permit"):
        parse(Egress, {"allow": ["other.test:80"]}, "the test").within(ceiling)


@pytest.mark.parametrize(
    ("refused", "egress"),
    [
        (Refused("a.test", None, NOT_LISTED), {"allow": ["a.test:80", "a.test:443"]}),
        (Refused("a.test", 8080, NOT_LISTED), {"allow": ["a.test:8080"]}),
        (
            Refused("a.test", 80, "the name resolves to 10.0.0.5, which is not global unicast"),
            {"hosts": {"a.test": "10.0.0.5"}},
        ),
    ],
)
def test_the_cure_for_a_refusal_can_be_pasted_into_the_policy(refused, egress):
    offered = [yaml.safe_load(line)["build"]["egress"] for line in re.findall("`(.*?)`", cure([refused], Egress()))]
    assert offered == [{"package_sources": True}, egress]
