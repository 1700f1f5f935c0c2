"""Where cells run in a microVM, so does a Dockerfile's build."""

import subprocess

import anyio
import pytest

from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.pull import import_image
from stockade.spec.document import parse
from stockade.spec.policy.policy import Policy
from tests.images.samples import Contents, shell_tree

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def build_watched(home, context, last, **policy):
    """The image, and the files of this home that the host's kernel had as disks meanwhile."""
    step = "RUN cat /proc/version /proc/sys/kernel/random/uuid >/seen"
    (context / "Dockerfile").write_text(f"FROM vm-shell\n{step}\nCOPY Dockerfile /\nRUN sleep 1; echo {last} >/last\n")
    disks = set()

    async def watch():
        while True:
            listed = await anyio.run_process(["losetup", "--noheadings", "--output", "BACK-FILE"])
            disks.update(line for line in listed.stdout.decode().splitlines() if f"{home.path}/" in line)
            await anyio.sleep(0.3)

    async with anyio.create_task_group() as group:
        group.start_soon(watch)
        image = await build_image(context, policy=parse(Policy, policy, "the test"))
        group.cancel_scope.cancel()
    return Contents(image), disks


@pytest.mark.parametrize(("isolation", "steps"), [("vm", "container"), ("nested", "gvisor")])
async def test_a_build_runs_in_a_microvm_and_the_host_mounts_nothing_for_it(guest, tmp_path, isolation, steps):
    await import_image("vm-shell", shell_tree(tmp_path / "shell"))
    (context := tmp_path / "context").mkdir()
    ours = subprocess.check_output(["cat", "/proc/version"], text=True)
    on_host, disks = await build_watched(guest, context, tmp_path, isolation="gvisor", build={"isolation": "container"})
    assert on_host.text("seen").startswith(ours) and disks

    policy = {
        "isolation": isolation,
        "allow_emulation": True,
        "build": {"isolation": steps, "budgets": {"memory": "1GiB"}},
    }
    first, disks = await build_watched(guest, context, f"first {tmp_path}", **policy)
    assert ours not in first.text("seen") and ("gvisor" in first.text("seen")) == (steps == "gvisor") and not disks
    second, _ = await build_watched(guest, context, f"second {tmp_path}", **policy)
    assert (second.text("seen"), second.text("last")) == (first.text("seen"), f"second {tmp_path}\n")
