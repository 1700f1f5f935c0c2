"""Files whose presence in an image suggests work that a given runsc cannot do."""

import re
from dataclasses import dataclass
from typing import Literal

_FIRST_TRIED = "20261203"
_WITH_OUR_FIXES = "+stockade"  # in the version of the runsc that set-up builds


@dataclass(frozen=True)
class Sign:
    file: str
    what: str
    # Every runsc that was tried; one that lacks our fixes to its network links; or one older than any that was tried.
    under: Literal["any", "upstream", "earlier"]
    trial: str | None  # by which the tests hold this line to what the pinned runsc does


SIGNS = (
    Sign("gdb", "gdb's hardware watchpoints", "any", "gdb watchpoints"),
    Sign("gdb", "gdb -p", "any", "gdb -p"),
    Sign("ld-linux.so.2", "32-bit programs", "any", "32-bit programs"),
    Sign("setfacl", "access control lists", "any", "access control lists"),
    Sign("nmap", "root's nmap of another service", "upstream", "nmap"),
    Sign("scapy", "scapy's sending and receiving", "upstream", "scapy"),
    Sign("tcpdump", "tcpdump's filters", "upstream", "tcpdump"),
    Sign("dumpcap", "tshark's capture filters", "upstream", None),
    Sign("masscan", "masscan", "upstream", None),
    Sign("hping3", "hping3", "upstream", None),
    Sign("sudo", "sudo", "earlier", "sudo"),
    Sign("doas", "doas", "earlier", "setuid programs"),
    Sign("pwn", "pwntools' process()", "earlier", "pwntools process()"),
)


def affected(runsc_version: str) -> list[Sign]:
    """A version with no date in it counts as an early one."""
    dated = re.search(r"\b20\d{6}\b", runsc_version)
    applies = {
        "any": True,
        "upstream": _WITH_OUR_FIXES not in runsc_version,
        "earlier": not dated or dated[0] < _FIRST_TRIED,
    }
    return [sign for sign in SIGNS if applies[sign.under]]
