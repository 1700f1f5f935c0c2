"""Work that gVisor slows is marked, and computing or waiting is not."""

import time

import pytest

from stockade.engine.cgroups import Cgroup
from stockade.engine.sensors.slowness import NOTABLE_S, Slowness, Times
from stockade.harness import gvisor_breakage
from stockade.spec.cell.cell import Labels
from tests.sensors.watched import watched_cell

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("processor", "kernels", "counted"),
    [(1.5, 1.25, 1250), (0.25, 0.25, 250), (2, 0.5, 0), (0.02, 0.02, 0)],
    ids=["starting processes", "the same on a crowded host", "computing", "waiting"],
)
def test_only_seconds_that_the_kernels_fill_count(processor, kernels, counted):
    slowness = Slowness(Cgroup("/unused"))
    for second in range(1001):
        slowness.add(Times(second, 500 + second * processor, 400 + second * kernels))
    assert slowness.seconds == counted


async def test_a_long_loop_of_processes_is_marked_under_gvisor(home):
    async with watched_cell("gvisor") as box:
        await box.sh("/bin/true")
        assert not box.of("box.slowed")
        deadline = time.monotonic() + 20 * NOTABLE_S
        while not box.of("box.slowed"):
            assert time.monotonic() < deadline
            await box.sh("for i in $(seq 100); do /bin/echo | /bin/cat; done")
        summary = await box.cell._close()
    assert [(each["kind"], each["subject"]) for each in summary["limited_by"]] == [("speed", "default")]
    labels = Labels(task="slow", sample="1")
    gvisor_breakage.remember(labels, summary)
    assert (labels.task, labels.sample) not in gvisor_breakage._seen


def test_a_services_name_cannot_make_slowness_count_as_breakage():
    labels = Labels(task="slow", sample="named")
    limit = {"kind": "speed", "subject": "gVisor", "reason": "gVisor spent over 30 s on system calls"}
    gvisor_breakage.remember(labels, {"isolation": "gvisor", "limited_by": [limit]})
    assert (labels.task, labels.sample) not in gvisor_breakage._seen
