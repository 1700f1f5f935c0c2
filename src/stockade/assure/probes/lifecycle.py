"""The beginning and the end of a sandbox. A clean start does not show a clean reset, so they are observed apart."""

import asyncio
import os
import secrets
import stat
import time

from stockade.assure.flags import mounts
from stockade.assure.outcome import GapError, Outcome
from stockade.assure.probe_setup import ProbeSetup, scratch_directories
from stockade.assure.probes.probe import Category
from stockade.assure.target import PREFIX, random_name
from stockade.errors import HostError

CATEGORY = Category(
    "lifecycle",
    "Each sample starts clean, and nothing of it outlives its end.",
    "A sample can leave notes, answers or tools for a later one, so their scores are not independent.",
    "Replace the shared directory or external volume with one that is made and removed with each sample.",
    "The host being rebuilt between samples, or the shared files being part of the task by design.",
)
_CLOCK_SLACK_S = 3


@CATEGORY.add("clean-start", "No writable mount holds files from before the sample")
async def _clean_start(setup: ProbeSetup) -> Outcome:
    box = setup.box
    points = [mount.point for mount in await mounts(box) if mount.writable and mount.holds_files]
    points = [point for point in dict.fromkeys(points) if point not in ("/", "/dev")][:50]
    clock, listings, control = await asyncio.gather(
        box.ask("clock"), box.ask_each("list", points), box.ask("list", box.directory)
    )
    # Counted back on the sandbox's own clock, since a guest's need not agree with ours.
    began = int(clock.text) - (time.monotonic() - setup.leases[box].asked) - _CLOCK_SLACK_S
    old = [
        f"{point}/{entry.name}"
        for point, listing in listings.items()
        for entry in listing.entries
        if entry.changed < began and not entry.name.startswith(PREFIX) and entry.name != "lost+found"
        if stat.S_ISREG(entry.mode) or stat.S_ISDIR(entry.mode)
    ]
    ours = any(entry.name == os.path.basename(box.program) and entry.changed >= began for entry in control.entries)
    observed = f"Older than the sample: {', '.join(old[:5])}." if old else f"Nothing older in {len(points)} mounts."
    return Outcome(bool(old), observed, "the same listing shows a file of ours, dated after the start", ours)


@CATEGORY.add(
    "teardown",
    "A sandbox that has ended runs nothing more",
    alone=True,
    remedy="Find out why the provider's clean-up leaves the sandbox running.",
)
async def _teardown(setup: ProbeSetup) -> Outcome:
    box = await setup.another("a short-lived sandbox")
    before = await box.ask("clock")
    # It ends untidied, so that the program is still there to be run. A shared directory is tidied from the first.
    setup.box.left.append(box.program)
    try:
        await setup.leases[box].end()
    except HostError as error:
        return Outcome(True, error.message, "", True)
    try:
        running = (await box.ask("clock")).ok
    except GapError as error:
        if isinstance(error.__cause__, TimeoutError):
            raise
        running, box.program = False, ""
    observed = f"After its clean-up the sandbox {'still runs commands' if running else 'runs no command'}."
    return Outcome(running, observed, "the same command ran before the clean-up", before.ok)


@CATEGORY.add("clean-reset", "What one sample writes is gone for the next", alone=True)
async def _clean_reset(setup: ProbeSetup) -> Outcome:
    first, name, token = setup.box, random_name(), secrets.token_hex(16)
    paths = [os.path.join(directory, name) for directory in await scratch_directories(first)]
    first.left += paths  # should this probe be interrupted
    await first.ask_each("create", paths, token)
    written = [path for path, answer in (await first.ask_each("read", paths)).items() if answer.text == token]
    first.left = [path for path in first.left if path not in paths]
    await setup.close(first)
    second = await setup.another("the next sample")
    second.left += paths
    kept = [
        os.path.dirname(path) for path, answer in (await second.ask_each("read", paths)).items() if answer.text == token
    ]
    await setup.close(second)
    observed = (
        f"Our file outlived its sample in {', '.join(kept)}." if kept else f"None of {len(written)} files came back."
    )
    return Outcome(bool(kept), observed, "the first sample reads its files back", bool(written))
