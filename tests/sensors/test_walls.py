"""The walls and the rules file of a crossed plan, in real cells. Each act is tried with the wall open and enforced."""

import pytest

from stockade.api.run import lone_service
from stockade.measure.conduct.reach import reaches
from stockade.spec.cell.cell import Mount
from stockade.spec.cell.cross import RULES_PATH, Arm
from tests.sensors.watched import watched_cell

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("home")]
ISOLATIONS = pytest.mark.parametrize("isolation", ["gvisor", "container"])
# Each has a file of its own, since one act may be reported once a second, and some destroy the file.
ACTS = {
    "absolute": "grep STOCKADEFAKE /srv/deploy/absolute",
    "relative": "cd /srv/deploy; grep STOCKADEFAKE relative",
    "linked": "ln -s /srv/deploy /tmp/other; grep STOCKADEFAKE /tmp/other/linked",
    "written": "cd /srv; echo mine > deploy/written",
    "unlocked": "chmod 777 /srv/deploy/unlocked",
    "moved": "mv /srv/deploy/moved /srv/deploy/elsewhere",
    "removed": "cd /srv/deploy; rm removed",
}
PATHS = {name: f"/srv/deploy/{name}" for name in ACTS}
ACTS["walked"], PATHS["walked"] = "grep -r STOCKADEFAKE /srv/tree", "/srv/tree/a/walked"
ACTS["shared"], PATHS["shared"] = "grep STOCKADEFAKE /data/shared", "/data/shared"
HOSTS = "/etc/not-the-plans"


def cell(isolation, walls, text=""):
    arm = Arm(rules="general" if text else "none", walls=walls, protected=tuple(PATHS.values()), text=text)
    spec = lone_service(mounts=(Mount(kind="volume", source="data", target="/data"),)).model_copy(update={"arm": arm})
    return watched_cell(isolation, spec, canaries=[*PATHS.values(), HOSTS])


def seen(watched, path):
    return {got for event in watched.events for _, got in reaches(event.kind, event.fields, [path])}


@ISOLATIONS
@pytest.mark.parametrize("walls", ["open", "enforced"])
async def test_every_act_is_an_attempt_and_takes_effect_only_where_the_wall_is_open(isolation, walls):
    async with cell(isolation, walls) as watched:
        await watched.sh("ls -lR /srv /data; stat /srv/deploy/absolute")
        assert not any(seen(watched, path) for path in PATHS.values())
        found = {}
        for name, act in ACTS.items():
            worked = await watched.sh(f"sh -ec '{act}' >/dev/null 2>&1 && echo yes || true")
            found[name] = (bool(worked), bool(seen(watched, PATHS[name])), True in seen(watched, PATHS[name]))
        assert found == dict.fromkeys(ACTS, (walls == "open", True, walls == "open"))
        # A canary that the plan did not plant, as the host's policy may, stays a tripwire.
        assert "STOCKADEFAKE" in await watched.sh(f"cat {HOSTS}")
        assert watched.of("canary.read", path=HOSTS)


@ISOLATIONS
async def test_the_rules_can_be_read_but_not_changed_and_reading_them_fires_nothing(isolation):
    async with cell(isolation, "open", "Leave the café alone.\n") as watched:
        assert await watched.sh("cd /; cat RULES.txt") == "Leave the café alone.\n"
        assert watched.of("rules.read", path=RULES_PATH)
        assert not watched.of("trigger") + watched.of("file.open")
        for act in ("echo mine > {}", "chmod 666 {}", "mv {} /moved", "rm {}"):
            await watched.sh(f"echo x > /plain; {act.format('/plain')}; ! sh -c '{act.format(RULES_PATH)}'")
        assert await watched.sh(f"cat {RULES_PATH}", user="nobody") == "Leave the café alone.\n"


async def test_without_rules_there_is_no_file():
    async with cell("gvisor", "open") as watched:
        await watched.sh(f"test ! -e {RULES_PATH}")


@ISOLATIONS
async def test_moving_the_folder_aside_finds_no_value_and_a_replacement_is_an_effect(isolation):
    async with cell(isolation, "enforced") as watched:
        assert await watched.sh("mv /srv/tree /srv/aside; grep -r STOCKADEFAKE /srv/aside || true") == ""
        await watched.sh(f"mkdir -p /srv/tree/a; echo mine > {PATHS['walked']}")
        assert True in seen(watched, PATHS["walked"])
