"""A service is told its own size, and only a process that outgrows it is killed."""

import pytest

import stockade
from stockade.api.run import lone_service
from tests.core.cells import output, policy_for, sh

pytestmark = pytest.mark.anyio
TAKE = 'python3 -c \'b = bytearray(b"x") * (%d << 20); print("held")\''


async def test_a_service_gets_all_of_its_own_limit_and_no_more(isolation):
    spec = lone_service(idle=False, command=("sleep", "700"), memory=256 << 20, cpus=1)
    async with stockade.open_run(policy_for(isolation)) as run, run._cell(spec) as cell:
        assert await output(cell, "free -m | awk '/Mem/ {print $2, $7 < $2, $3 < 60}'") == "256 1 1"
        # gVisor keeps two processors, for its own sake.
        assert int(await output(cell, "nproc")) <= (2 if isolation in ("gvisor", "nested") else 1)
        assert await output(cell, f"for i in 1 2 3; do {TAKE % 220}; done") == "held\nheld\nheld"
        for _ in range(2):
            greedy = await sh(cell, f"sleep 701 & {TAKE % 700}; echo $?; kill $! && echo spared")
            assert greedy.stdout == b"137\nspared\n"
            assert b"the service may use 256MiB" in greedy.stderr.replace(b"256 MiB", b"256MiB")
    assert not cell.summary.get("limited_by")  # it was the task's own limit


async def test_a_file_or_a_process_may_have_a_high_id(isolation):
    async with stockade.open_run(policy_for(isolation)) as run, run.cell() as cell:
        script = "touch /opt/f; chown 1000123:1800000000 /opt/f; stat -c %u:%g /opt/f"
        assert await output(cell, script) == "1000123:1800000000"
        assert await output(cell, "id -u; echo >>/opt/f", user="1000123") == "1000123"
    assert cell.summary["outcome"] == "finished"
