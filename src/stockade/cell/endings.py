"""Puts into words why a service or a command ended. The engine's account is checked for shape, and clipped."""

import os

from stockade.cell.config import CellConfig
from stockade.engine.framing import Message
from stockade.errors import CellDiedError
from stockade.spec.quantities import show_size
from stockade.spec.text import printable

_QUOTE = " Its last output:\n"
_CAUSES = {
    "unkillable": "was killed from outside, since a command in it could not be killed alone",
    "garbled": "was killed, since its init stopped making sense",
    "died": "died",
}


def number(message: Message, key: str, most: int = 255) -> int | None:
    value = message.get(key)
    return value if type(value) is int and 0 <= value <= most else None


def start_failure(details: Message, program: str = "its command") -> str:
    reason = os.strerror(number(details, "errno") or 0)
    match details.get("step"):
        case "user":
            return "its user or group is not in the image"
        case "directory":
            return f"its working directory cannot be entered: {reason}"
        case "lost":
            return "the process that watched it was killed"
    return f"{program}: {reason}"


def last_output(how: Message) -> str:
    return str(how.get("log") or "").strip()[-1000:]


def memory_limit(name: str, how: Message, config: CellConfig) -> tuple[str, str]:
    """The limit that a service met, and the key that sets it."""
    if how.get("out_of_memory") == "service" and name in config.services and (own := config.services[name].memory):
        return f"the service may use {show_size(own)}", "the service's `mem_limit`"
    return f"the cell may use {show_size(config.policy.budgets.memory)}", "`budgets.memory` in the policy"


def service_ended(name: str, how: Message, config: CellConfig) -> CellDiedError:
    cause, fix, budgets = str(how.get("cause")), None, config.policy.budgets
    if fault := how.get("fault"):
        what = f"was lost: {str(fault)[:200]}"
    elif how.get("out_of_memory"):
        limit, key = memory_limit(name, how, config)
        what, fix = f"ran out of memory and was killed ({limit})", f"Raise {key}."
    elif cause == "exited":
        what = f"has ended: its main process exited with status {number(how, 'code')}"
    elif cause == "main failed":
        what = f"could not run: {start_failure(how)}"
    elif cause == "died" and how.get("out_of_processes"):
        what = f"died after it reached its limit of {budgets.processes} processes"
        fix = "Raise `budgets.processes` in the policy."
    else:
        what = _CAUSES.get(cause, "died")
    return CellDiedError(f"Service `{name}` {what}.{quoted(last_output(how))}", fix)


def quoted(output: str) -> str:
    """To end a message about a service."""
    return f"{_QUOTE}{printable(output, lines=True)}" if output else ""


def unquoted(message: str) -> str:
    """For the evidence, which every user of the host can read."""
    return message.partition(_QUOTE)[0]
