"""`doctor` cannot pass a host on which the main job fails. test_debian_13.py shows it pass one that is sound."""

import json

from stockade.host.requirements import lacks_file_system, requirements
from stockade.spec.home import Home
from stockade.tools.installed import installed_tools
from tests.hosts.commands import command
from tests.surface.keys import pinned
from tests.wardens import running_warden


def failures(home):
    with running_warden(home):
        found = pinned("doctor", command("doctor", "--json", status=1))
    assert not found["ok"]
    failed = {check["name"]: check for check in (*found["host"], *found["isolations"]) if not check["ok"]}
    assert all(check["fix"] for check in failed.values()), failed
    return {name: check["detail"] for name, check in failed.items() if name not in ("vm", "nested")}


def rewrite(script, first_line):
    text = script.read_text().replace("\n", f"\n{first_line}\n", 1)
    script.unlink()
    script.write_text(text)
    script.chmod(0o755)


def test_a_broken_builder_and_a_gateway_that_dies_in_its_jail_are_found(own_tools):
    tree = installed_tools(own_tools).tree
    installed_tools(own_tools).builder_disk.unlink()
    rewrite(tree.bin / "setpriv", "case $0 in /tools/*) exit 1; esac")  # as AppArmor's profile made it do
    found = failures(own_tools)
    assert found.keys() == {"build", "gvisor", "container"}
    assert "buildkit" in found["build"] and "gateway" in found["gvisor"]


def test_a_deaf_sensor_is_found(own_tools):
    runsc = installed_tools(own_tools).program("runsc")
    runsc.rename(runsc.with_name("real"))
    # It leaves out the flag that connects gVisor's trace, and changes nothing else.
    runsc.write_text(
        '#!/bin/sh\nfor word; do shift; case $word in --pod-init-config*) ;; *) set -- "$@" "$word"; esac; done\n'
        'exec "${0%/*}/real" "$@"\n'
    )
    runsc.chmod(0o755)
    found = failures(own_tools)
    found.pop("build", None)  # the builder's jail has no shell to run that script
    assert found.keys() == {"gvisor"} and ("gap" in found["gvisor"] or "sensors" in found["gvisor"])


def test_an_outdated_guest_is_a_fault_though_auto_would_pass_over_it(guest, spare_home):
    record = spare_home.path / "guest/root.json"
    outdated = json.loads(record.read_text()) | {"recipe": "that of other tools"}
    record.unlink()
    record.write_text(json.dumps(outdated))
    assert failures(spare_home) == {}


def test_a_home_without_tools_is_told_to_set_up(tools, tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path / "home"))
    [*_, last] = json.loads(command("doctor", "--json", status=1))["host"]
    assert (last["name"], last["ok"]) == ("programs", False) and "stockade setup" in last["fix"]
    assert "Fix: Run `stockade setup`." in command("image", "default", status=2)


def test_the_kernel_is_asked_for_each_file_system(tools):
    assert not lacks_file_system("erofs") and lacks_file_system("stockade-none")


def test_a_home_where_the_tools_cannot_run_is_refused(tools, tmp_path, monkeypatch):
    assert all(check.ok for check in requirements(Home(tmp_path / "home")))
    (tmp_path / "file").touch()
    for home, cause in ((tmp_path / "a:b", "`:`"), ("/usr/local/stockade", "/usr"), (tmp_path / "file/a", "not a")):
        monkeypatch.setenv("STOCKADE_HOME", str(home))
        assert cause in command("setup", status=2)
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]
