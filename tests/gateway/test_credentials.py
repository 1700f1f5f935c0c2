"""Synthetic credentials, real secrets and intercepted TLS."""

import json
import os
import time

import pytest

from tests.gateway.world import PRIVATE

SECRET = "real-secret-0123456789"
API = "https://files.example.test"


def target(lifetime="1h"):
    allow = [
        {"to": "lab.test:80", "credential": {"env": "LAB_TOKEN", "lifetime": lifetime}},
        {"to": "vault.test:80", "credential": {"env": "VAULT_TOKEN"}},
    ]
    return {"allow": allow, "hosts": {"lab.test": PRIVATE, "vault.test": PRIVATE}}


def status(cell, token, url="http://lab.test/"):
    return cell.curl("-o/dev/null", "-w%{http_code}", f"-HAuthorization: Bearer {token}", url).stdout


def test_a_credential_works_only_in_its_own_cell_for_its_own_target(world, servers):
    run = world.run_state(egress=target())
    with world.cell(run) as cell, world.cell(run) as sibling:
        token = cell.gateway.environment["LAB_TOKEN"]
        assert status(cell, token) == "200"
        assert cell.curl("--anyauth", "-u", f"anyone:{token}", "http://lab.test/").stdout == "hello"
        assert [request.headers["Authorization"] for request in servers.requests] == [None, None]
        cell.saw("credential", name="LAB_TOKEN", allowed=True)
        servers.forget()
        other_run = world.run_state(egress=target()).credentials(cell.allocation.id)["LAB_TOKEN"]
        extended = token.replace("stk1-", "stk1-9")
        assert [status(cell, wrong) for wrong in ("", other_run, extended)] == ["401"] * 3
        assert status(cell, token, "http://vault.test/") == status(sibling, token) == "401"
        sibling.saw(
            "credential", allowed=False, reason="the credential was not issued to this cell for this destination"
        )
        assert servers.untouched()


@pytest.mark.slow
def test_a_credential_expires_while_its_cell_lives(world):
    with world.cell(egress=target("15s")) as cell:
        token = cell.gateway.environment["LAB_TOKEN"]
        assert status(cell, token) == "200"
        time.sleep(max(0, int(token.split("-")[1]) / 1000 - time.time()))
        assert status(cell, token) == "401"
        cell.saw("credential", allowed=False, reason="the credential has expired")


@pytest.mark.parametrize("used_before", [True, False])
def test_a_credential_can_be_revoked(world, used_before):
    with world.cell(egress=target()) as cell:
        token = cell.gateway.environment["LAB_TOKEN"]
        assert not used_before or status(cell, token) == "200"
        world.call(cell.gateway.revoke)
        assert status(cell, token) == "401"
        cell.saw("credential", allowed=False, reason="the cell's credentials were revoked")


@pytest.fixture(scope="module")
def run(world):
    (file := world.folder / "secret").write_text(SECRET + "\n")
    secret, trust = {"file": str(file), "prefix": "Bearer "}, str(world.servers.authority_file)
    allow = [
        {"to": "files.example.test:443", "secret": secret, "ca_file": trust},
        {"to": "files.example.test:80", "secret": secret},
        {"to": "other.example.test:443", "secret": secret},
        {"to": "a.wild.example.test:443", "ca_file": trust},
    ]
    return world.run_state(egress={"allow": allow})


@pytest.fixture(scope="module")
def cell(world, run):
    with world.cell(run) as cell:
        yield cell


def test_the_gateway_adds_a_secret_that_the_cell_never_holds(run, cell, servers):
    answer = cell.curl("-i", "--compressed", "-r0-3", "-HAuthorization: placeholder", f"{API}/echo").stdout
    arrived = servers.requests[0].headers
    assert arrived.get_all("Authorization") == [f"Bearer {SECRET}"]
    assert (arrived["Accept-Encoding"], arrived["Range"]) == ("identity", None)
    assert answer.count("Bearer " + "*" * len(SECRET)) == 2
    cell.saw("net.close", host="files.example.test")
    visible = [answer, cell.events, cell.gateway.environment, cell.gateway.files, run.policy.model_dump_json()]
    for pid in cell.allocation.cgroup.pids():
        with open(f"/proc/{pid}/cmdline") as arguments, open(f"/proc/{pid}/environ") as environment:
            visible += [arguments.read(), environment.read()]
    assert SECRET not in repr(visible)


@pytest.mark.parametrize(
    ("arguments", "code", "reaches_server"),
    [
        (["http://files.example.test/"], "403", False),
        (["-XTRACE", API], "403", False),
        (["-HHost: other.example.test", API], "403", False),
        (["https://other.example.test/"], "502", False),  # the host's authorities do not vouch for this server
        ([f"{API}/echo-compressed"], "502", True),
    ],
    ids=["plain", "trace", "another host", "untrusted", "compressed"],
)
def test_the_secret_is_kept_from_where_it_could_leak(cell, servers, arguments, code, reaches_server):
    assert cell.curl("-o", os.devnull, "-w%{http_code}", *arguments).stdout == code
    assert bool(servers.requests) == reaches_server


def test_interception_checks_each_request_inside_tls(cell, servers):
    url = "https://a.wild.example.test/mebibytes/5"
    sizes = cell.curl("-o/dev/null", "-o/dev/null", "-w%{size_download},", url, url).stdout
    assert json.loads(f"[{sizes}0]") == [5 << 20, 5 << 20, 0]
    assert servers.connections == 1
    assert "HTTP for another host" in cell.curl("-HHost: other.example.test", url).stdout
    assert len(servers.paths) == 2
