"""What cancelling a transfer, an odd file or a busy client must not cost a cell."""

import errno
import functools
import os
import time

import anyio
import pytest

import stockade
from tests.core.cells import MICROVMS, output, policy_for, sh

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def cell(isolation):
    async with stockade.open_run(policy_for(isolation)) as run, run.cell() as cell:
        yield cell


@pytest.fixture
def patience(isolation):
    return 30 if isolation in MICROVMS else 2


async def until_transferring(cell, wanted):
    """Each transfer has a worker of init's, as has the command that counts them."""
    with anyio.fail_after(120):
        while (int(await output(cell, "ps -eo ppid=,comm= | grep -c '^ *1 stockade-init'")) > 1) != wanted:
            await anyio.sleep(0.05)


async def cancel(cell, transfer, meanwhile="true"):
    async with anyio.create_task_group() as group:
        group.start_soon(transfer)
        await until_transferring(cell, True)
        await output(cell, meanwhile)
        group.cancel_scope.cancel()


async def test_a_cancelled_read_stops_and_leaves_the_service(cell):
    await cancel(cell, functools.partial(cell.read_file, "/dev/urandom", limit=2**60))
    await until_transferring(cell, False)


async def test_a_cancelled_write_stops_and_leaves_the_service(cell):
    await output(cell, "mkfifo /dev/shm/full; setsid sleep 7101 <>/dev/shm/full >/dev/null 2>&1 &")
    await cancel(cell, functools.partial(cell.write_file, "/dev/shm/full", bytes(1 << 20)))
    await until_transferring(cell, False)


@pytest.mark.slow
async def test_a_transfer_that_cannot_confirm_its_end_is_left_alone(cell, isolation):
    others = "$(ps -eo pid=,ppid=,comm= | awk -v own=$PPID '$2 == 1 && $1 != own && /stockade-init/ {print $1}')"
    await cancel(cell, functools.partial(cell.read_file, "/dev/urandom", limit=2**60), f"kill -STOP {others}")
    await anyio.sleep(60 if isolation in MICROVMS else 12)  # past the time that a command has to confirm its kill
    await output(cell, f"kill -CONT {others}")
    await until_transferring(cell, False)


@pytest.mark.parametrize("path", ["/dev/shm/pipe", "/dev/shm/socket", "/dev/ptmx"])
async def test_what_is_no_file_is_an_error_to_read(cell, path):
    bind = "import socket; socket.socket(socket.AF_UNIX).bind('/dev/shm/socket')"
    await sh(cell, f'mkfifo /dev/shm/pipe && python3 -c "{bind}"')
    with pytest.raises(OSError, match="not a regular file") as caught:
        await cell.read_file(path)
    assert caught.value.errno == errno.EINVAL  # as under Docker


async def test_a_pipe_in_place_of_the_list_of_users_holds_nothing_up(cell, patience):
    await output(cell, "for name in passwd group; do mv /etc/$name /etc/$name.was; mkfifo /etc/$name; done")
    await output(cell, "for name in passwd group; do mv /etc/$name.was /etc/$name; done", timeout=10 * patience)


async def while_busy(cell, seconds, script, **options):
    """The event loop stands still from the moment at which the command runs."""
    results = []

    async def run():
        results.append(await sh(cell, f": >/dev/shm/begun; sleep 0.5; {script}", **options))

    async with anyio.create_task_group() as group:
        group.start_soon(run)
        await output(cell, "until rm /dev/shm/begun 2>/dev/null; do sleep 0.01; done")
        time.sleep(seconds)
        woke = time.time()
    return results[0], woke


async def test_output_goes_on_while_the_client_is_busy(cell, patience):
    await cell.write_file("/dev/shm/data", data := os.urandom(3 << 20))
    script = "cat /dev/shm/data; cat /dev/shm/data >&2; cat /dev/shm/data; date +%s.%N >/dev/shm/ended"
    result, woke = await while_busy(cell, patience + 1.5, script, timeout=patience + 1)
    assert (result.stdout == 2 * data, result.stderr == data) == (True, True)
    assert float(await cell.read_file("/dev/shm/ended")) < woke


async def test_waiting_for_a_busy_clients_input_is_not_held_against_a_command(cell, patience):
    result, _ = await while_busy(cell, patience + 1.5, "wc -c", input=bytes(8 << 20), timeout=patience + 1)
    assert int(result.stdout) == 8 << 20


@pytest.mark.slow
async def test_nor_is_waiting_to_write_more_than_the_warden_will_hold(cell, patience):
    options = {"timeout": 4 * patience, "output_limit": 100 << 20}
    result, _ = await while_busy(cell, 4 * patience + 3, "dd if=/dev/zero bs=1M count=72", **options)
    assert len(result.stdout) == 72 << 20


async def test_a_flood_does_not_put_its_time_out_off(cell):
    with pytest.raises(stockade.CommandTimeoutError):
        await cell.exec(["yes"], timeout=0.5)
