"""The jails' system call filters, as the kernel applies them."""

import errno
import socket
import subprocess

import pytest

from stockade.errors import HostError
from stockade.tools import seccomp
from stockade.tools.installed import installed_tools
from tests.wardens import TOOLS_HOME

_ATTEMPTS = """
import os, socket, threading
pair = socket.socketpair()
for attempt in (
    lambda: os.mkdir("/tmp/made"),
    lambda: pair[0].send(b"x", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL),
    lambda: pair[0].send(b"x", socket.MSG_NOSIGNAL),
    lambda: socket.socket(socket.AF_UNIX),
    lambda: socket.socket(socket.AF_INET),
    lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW),
    lambda: os.unshare(os.CLONE_NEWUSER),
    lambda: threading.Thread().start(),
):
    try:
        attempt()
        print(0)
    except OSError as error:
        print(error.errno)
"""


def attempts(tree, refusals):
    with open(seccomp.memory_file(seccomp.compile_filter(tree, refusals))) as rules:
        argv = [*tree.inside(), "--seccomp", str(rules.fileno()), "python3", "-c", _ATTEMPTS]
        return list(map(int, subprocess.check_output(argv, pass_fds=[rules.fileno()]).split()))


@pytest.fixture
def tree(warden):
    return installed_tools(TOOLS_HOME).tree


def test_a_filter_refuses_what_it_names_and_nothing_else(tree):
    refusals = (
        *seccomp.refuse("mkdir", "mkdirat", error=errno.EROFS),
        *seccomp.refuse_flag("sendto", 3, socket.MSG_DONTWAIT),
        *seccomp.refuse_other_values("socket", 0, [socket.AF_INET]),
        *seccomp.NEW_USER_NAMESPACES,
    )
    assert attempts(tree, ()) == [0] * 8
    assert attempts(tree, refusals) == [errno.EROFS, errno.EPERM, 0, errno.EPERM, 0, errno.EPERM, errno.EPERM, 0]


def test_a_misspelt_call_is_an_error_and_not_a_hole(tree):
    with pytest.raises(HostError, match="no system call named mkdri"):
        seccomp.compile_filter(tree, seccomp.refuse("mkdri"))
