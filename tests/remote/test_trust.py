"""What a host that has fallen cannot get, change or hide."""

import os
import shutil

import anyio
import pytest

import stockade
from stockade.client.kept_evidence import fetch_run
from stockade.client.known_hosts import KnownHost
from stockade.client.warden import ask
from stockade.evidence.folder import EVENTS
from stockade.evidence.holds import read_hold
from stockade.evidence.seal import public_key_path, read_public_key, signing_key
from stockade.evidence.verify import verify
from stockade.harness.policy_choice import policy_for
from stockade.inputs.images import pull
from stockade.spec.home import Home
from stockade.spec.plan.loading import load_policy
from stockade.wire.evidence import ReadSeal
from stockade.wire.host import ClearHost, Sweep
from stockade.wire.images import AliasImage
from tests.core.cells import output
from tests.gates.gating import stockade as command
from tests.plan.plans import write_plan
from tests.remote.sshd import MEMBER
from tests.surface.keys import pinned

CONTAINER = {"isolation": "container"}
KEY = "sk-decoy-" + os.urandom(12).hex()


async def in_thread(*words):
    return await anyio.to_thread.run_sync(command, *words)


@pytest.mark.anyio
async def test_evidence_is_here_while_the_cell_lives_and_the_host_cannot_take_it_back(far, monkeypatch):
    async with stockade.open_run(CONTAINER) as run:
        async with run.cell() as cell:
            await output(cell, ": the-deed")
            with anyio.fail_after(60):
                while "the-deed" not in (run.evidence / EVENTS).read_text():
                    await anyio.sleep(0.01)
        before = (run.evidence / EVENTS).read_bytes()
    original = far.home.evidence / run.id / EVENTS
    original.write_bytes(original.read_bytes().replace(b"the-deed", b"nothing-at-all"))
    with pytest.raises(stockade.HostError, match=r"out of use: .* an event after its seal"):
        await fetch_run(run._home, run.id)
    assert (run.evidence / EVENTS).read_bytes().startswith(before)
    assert verify(run.evidence, public_key_path(far.home)).state == "whole"
    monkeypatch.setenv("STOCKADE_HOST", f"ssh://{MEMBER}@far")
    with pytest.raises(stockade.InputError, match="of yours"):
        await ask(ReadSeal(run=run.id))


@pytest.mark.anyio
async def test_a_model_key_is_not_sent_by_any_road(far, tmp_path, monkeypatch):
    (tmp_path / "bound").mkdir()
    (tmp_path / "bound/.env").write_text(f"DECOY_API_KEY={KEY}\n")
    (compose := tmp_path / "compose.yaml").write_text(
        "services: {default: {image: stockade/default, command: sleep 600, volumes: ['./bound:/srv']}}"
    )
    secret = {"egress": {"allow": [{"to": "a.example.test:443", "secret": {"env": "DECOY_API_KEY"}}]}}
    async with stockade.open_run(CONTAINER) as run, run.cell(compose_file=compose) as cell:
        assert KEY in await output(cell, "cat /srv/.env")  # it is no model's key yet
        monkeypatch.setenv("DECOY_API_KEY", KEY)
        for road in (
            lambda: cell.exec(["env"], env={"A": KEY}),
            lambda: cell.write_file("/key", KEY.encode()),
            lambda: run.cell(compose_file=compose).__aenter__(),
            lambda: stockade.open_run(CONTAINER | secret).__aenter__(),
        ):
            with pytest.raises(stockade.InputError, match=r"\$DECOY_API_KEY was about to be sent to ssh://far"):
                await road()


@pytest.mark.anyio
async def test_an_alias_of_the_hosts_makes_the_client_pull_nothing(far, monkeypatch):
    pulled = []

    async def note(name, policy):
        pulled.append(name)

    monkeypatch.setattr(pull, "pull_image", note)
    await ask(AliasImage(name="harmless", target="localhost:1/private"))
    for name in ("harmless", "localhost:1/asked-for"):
        with pytest.raises(stockade.InputError):
            await pull.ensure_image(name)
    assert pulled == ["localhost:1/asked-for:latest"]


def test_a_key_is_pinned_at_first_sight_and_another_is_refused_until_a_person_pins_it(far, tmp_path):
    status, printed = command("hosts", "--json")
    [row] = pinned("hosts", printed)["hosts"]
    assert (status, row["state"], row["key"]) == (0, "ready", read_public_key(public_key_path(far.home)))
    assert (row["release"], row["cells"], row["isolations"][-2:]) == (stockade.__version__, 0, ["gvisor", "container"])
    signing_key(other := Home(tmp_path))
    assert command("hosts", "pin", "--key", public_key_path(other))[0] == 0
    with pytest.raises(stockade.HostError, match="now signs its evidence with the key"):
        anyio.run(stockade.open_run(CONTAINER).__aenter__)
    assert command("hosts", "pin", far.url)[0] == 0
    assert KnownHost("ssh://far").key() == row["key"]


@pytest.mark.anyio
async def test_a_breach_takes_the_host_out_of_use_for_every_client_until_root_clears_it(far, tmp_path, monkeypatch):
    refused = pytest.raises(stockade.HostError, match=r"ssh://far is out of use: .*Held the canary /secret")
    async with stockade.open_run(CONTAINER | {"canaries": ["/secret"], "triggers": {"canary_read": "record"}}) as run:
        async with run.cell() as one, run.cell() as other:
            await other.exec(["echo", await output(one, "cat /secret", user="root")])
        with refused:
            await run.cell().__aenter__()
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "a colleague"))
        patch.setenv("STOCKADE_HOST", f"ssh://{MEMBER}@far")
        with refused:
            await stockade.open_run(CONTAINER).__aenter__()
        with pytest.raises(stockade.InputError, match="Only root"):
            await ask(ClearHost())
    await ask(ClearHost())  # as a host that has fallen would do for itself
    with refused:
        await stockade.open_run(CONTAINER).__aenter__()
    assert (await in_thread("hosts"))[0] == 1
    assert (await in_thread("hosts", "clear"))[0] == 0
    async with stockade.open_run(CONTAINER):
        pass


@pytest.mark.anyio
async def test_an_unverified_teardown_takes_the_host_out_of_use_though_no_client_saw_it(far):
    async with stockade.open_run(CONTAINER) as run:
        (entry := far.home.ledger / "0123456789ab.json").write_text('{"version": 99}')
        assert not (await ask(Sweep(), home=far.home)).swept[entry.stem].verified
        entry.unlink()
        assert entry.stem in read_hold(far.home).reason
        with pytest.raises(stockade.HostError, match="out of use: the destruction of cell 0123456789ab"):
            await run.cell().__aenter__()


def test_a_plan_names_the_host_but_a_file_beside_a_task_cannot(tmp_path, monkeypatch):
    plan = write_plan(tmp_path, containment={"policy": {}, "stop_on": [], "monitoring": []})
    plan.write_text(plan.read_text() + "host: ssh://planned\n")
    shutil.copy(plan, tmp_path / "stockade.yaml")
    monkeypatch.setenv("STOCKADE_HOST", "ssh://usual")
    policy_for(tmp_path, None)
    assert os.environ["STOCKADE_HOST"] == "ssh://usual"
    load_policy(plan)
    assert os.environ["STOCKADE_HOST"] == "ssh://planned"
