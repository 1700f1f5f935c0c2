"""A user's own runsc, runc or Firecracker, and pins that move."""

import dataclasses
import json
import os
import shutil

import anyio
import pytest

import stockade
from stockade.cell.microvm.store import GuestStore
from stockade.errors import HostError
from stockade.evidence.folder import read_events
from stockade.host.install import Wishes, install_tools
from stockade.host.own_programs import known_fault
from stockade.tools import pins
from stockade.tools.installed import installed_tools
from tests.hosts.commands import command
from tests.wardens import GO_CACHES, running_warden


@pytest.mark.parametrize(
    ("name", "version", "fault"),
    [
        ("runsc", "0.0~20230807.0", "starts no cell"),
        ("runsc", "0.0~20240729.0", "hard links"),
        ("runsc", "release-20260727.0", "is older than"),
        ("runsc", "release-20260803.0", "is older than"),
        ("runsc", "release-20261203.0", None),
        ("runc", "1.1.5+ds1", "CVE-2024-21626"),
        ("runc", "1.1.12-0ubuntu3", None),
        ("firecracker", "1.14.3", "security fixes"),
        ("firecracker", "1.15.0", "security fixes"),
        ("firecracker", "1.16.0", "network namespace"),
        ("firecracker", "1.16.1", None),
    ],
)
def test_a_version_that_is_known_not_to_work_is_named(name, version, fault):
    found = known_fault(name, version)
    assert found is None if fault is None else fault in found


@pytest.mark.parametrize(
    ("name", "banners", "cause"),
    [
        ("runsc", {"runsc": "runsc version 0.0~20240729.0"}, "runsc 0.0~20240729.0, which loses writes"),
        ("runc", {"runc": "crun version 1.8"}, "does not answer as runc does"),
        ("runc", {}, "No such file"),
        ("firecracker", {"firecracker": "Firecracker v1.16.0", "jailer": "Jailer v1.16.0"}, "1.16.0, which starts no"),
        ("firecracker", {"firecracker": "Firecracker v1.16.1", "jailer": "Jailer v1.16.0"}, "its jailer is 1.16.0"),
        ("firecracker", {"firecracker": "Firecracker v1.16.1"}, "jailer: No such file"),
    ],
)
def test_setup_refuses_it_and_keeps_the_tools(own_tools, tmp_path, name, banners, cause):
    for program, banner in banners.items():
        (tmp_path / program).write_text(f"#!/bin/sh\necho {banner}\n")
    before = installed_tools(own_tools), set(own_tools.tools.iterdir())
    printed = command("setup", f"--{name}", tmp_path / name, status=2)
    assert cause in printed and str(tmp_path) in printed and "Fix: Name" in printed
    assert (installed_tools(own_tools), set(own_tools.tools.iterdir())) == before


def test_an_untried_runsc_runs_on_host_and_guest_and_is_said_to_be_untried(guest, pack, own_tools, tmp_path):
    pinned, later = pins.version("runsc"), "release-20991231" + pins.version("runsc")[16:]
    shutil.copytree(installed_tools(own_tools).part_folder("runsc"), tmp_path / "gvisor")
    for program in (tmp_path / "gvisor/runsc", tmp_path / "gvisor/gvisor-bin/gvisor_sentry"):
        program.write_bytes(program.read_bytes().replace(pinned.encode(), later.encode()))

    async def run_a_cell():
        async with stockade.open_run({"isolation": "gvisor"}) as run, run.cell() as cell:
            assert (await cell.exec(["echo", "ran"])).stdout == b"ran\n"
        return run, cell

    with running_warden(own_tools):
        printed = command("setup", "--runsc", tmp_path / "gvisor/runsc", "--no-microvm", "--no-demo")
        assert f"runsc {later} is this host's own, and Stockade has not been tried" in printed
        shutil.rmtree(tmp_path / "gvisor")
        run, cell = anyio.run(run_a_cell)
        assert cell.facts["tools"]["runsc"] == cell.facts["runtimes"]["runsc"] == later
        assert next(read_events(run.evidence)).fields["conditions"]["untried_tools"] == run.notices != []

        # A pack brings the pinned one, and must not take the user's away.
        command("setup", "--from", pack, "--no-microvm", "--no-demo")
        assert installed_tools(own_tools).versions()["runsc"] == later

        problem = json.loads(command("guest", "status", "--json", status=1))["problem"]
        assert "made from other tools" in problem["message"]
        command("guest", "build")
        assert GuestStore(own_tools).root().packages["runsc"] == later


def test_a_moved_pin_stops_cells_until_setup_has_checked_and_built_it(own_tools, monkeypatch):
    before = installed_tools(own_tools)
    for name, folder in GO_CACHES.items():
        monkeypatch.setenv(name, folder)
    with monkeypatch.context() as patch:
        patch.setattr(pins, "RUNC", dataclasses.replace(pins.RUNC, checksum="h1:another"))
        with pytest.raises(HostError, match="not those of this release of Stockade: runc"):
            installed_tools(own_tools)
        with pytest.raises(HostError, match=r"has the checksum h1:.*, and h1:another is pinned"):
            anyio.run(install_tools, own_tools, Wishes())
    assert installed_tools(own_tools) == before

    monkeypatch.setattr(pins, "digest", lambda part, real=pins.digest: "moved" if part == "runc" else real(part))
    anyio.run(install_tools, own_tools, Wishes())
    after = installed_tools(own_tools)
    assert {name for name in after.parts if after.parts[name] != before.parts[name]} == {"runc"}
    assert os.access(after.program("runc"), os.X_OK)
