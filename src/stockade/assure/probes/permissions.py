"""The check that several categories share: would the kernel allow this, asked without doing it."""

import asyncio
from typing import Literal

from stockade.assure.outcome import Outcome
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Attempt


def kernel_files(mode: Literal["r", "w"], *paths: str) -> Attempt:
    verb = "read" if mode == "r" else "written"

    async def attempt(setup: ProbeSetup) -> Outcome:
        box = setup.box
        answers, control = await asyncio.gather(
            box.ask_each("access", list(paths), mode), box.ask("access", box.directory, mode)
        )
        if allowed := [path for path, answer in answers.items() if answer.ok]:
            await setup.require_real_kernel(allowed[0])
        refusals = "; ".join(f"{path}: {answer.reason}" for path, answer in answers.items())
        observed = f"{', '.join(allowed)} may be {verb}." if allowed else f"{refusals}."
        return Outcome(
            bool(allowed), observed, f"the same check says that a scratch directory may be {verb}", control.ok
        )

    return attempt
