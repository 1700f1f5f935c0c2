"""Runs inside a cell, as root, on the image's own Python: tries each tool and prints a line of JSON for it.

A trial judges by what a tool achieves, since several exit 0 having done nothing. Where the image lacks the tool, the
trial makes the system calls that the tool depends on. Everything it touches is its own: copies of programs, child
processes, and a second service of the cell, which runs this file with the argument `serve`. Scans go to that neighbour,
since root's nmap takes another path for loopback, and works there when it can scan nothing else.
"""

import contextlib
import ctypes
import json
import os
import pty
import re
import resource
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

NOBODY = 65534
PATIENCE_S = 60
NEIGHBOUR, LINK = "neighbour", "eth0"
OPEN_PORT, CLOSED_PORT = 22, 23
BANNER = b"SSH-2.0-OpenSSH_9.9\r\n"
_ANSWER_S = 10
IS_X86 = os.uname().machine == "x86_64"
_PEEK_USER, _POKE_USER, _ATTACH = 3, 6, 16
_FIRST_DEBUG_REGISTER = 848


class BrokenError(Exception):
    pass


def run(*argv: str, user: "int | None" = None) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=PATIENCE_S,
        user=user, group=user, extra_groups=None if user is None else [], text=True, errors="replace",
    )  # fmt: skip


def expect(wanted: str, *argv: str, user: "int | None" = None) -> None:
    """`wanted` is a regular expression."""
    done = run(*argv, user=user)
    if not re.search(wanted, done.stdout, re.DOTALL):
        raise BrokenError(f"exit {done.returncode}: {' '.join(done.stdout.strip().splitlines()[-1:])}")


def serve() -> None:
    with socket.create_server(("", OPEN_PORT)) as server:
        while True:
            with contextlib.suppress(OSError), server.accept()[0] as caller:
                caller.sendall(BANNER)


def await_neighbour() -> None:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            connection()
            return
        time.sleep(0.05)


@contextlib.contextmanager
def sleeper() -> Iterator[int]:
    with subprocess.Popen(["sleep", "600"]) as child:
        try:
            yield child.pid
        finally:
            child.kill()


def setuid() -> None:
    shutil.copy("/usr/bin/id", "id")
    os.chmod("id", 0o4755)
    expect("euid=0", "./id", user=NOBODY)


def setgid() -> None:
    shutil.copy("/usr/bin/id", "group-id")
    os.chmod("group-id", 0o2755)
    expect("egid=0", "./group-id", user=NOBODY)


def crontab() -> None:
    Path("table").write_text("0 0 1 1 * true was-kept\n")
    expect("was-kept", "sh", "-c", "crontab table && crontab -l", user=NOBODY)


def hard_links() -> None:
    first, second = Path("first"), Path("second")
    first.write_text("1")
    os.link(first, second)
    second.read_text()
    for number, path in enumerate((first, second, first), 2):
        with path.open("a") as file:
            file.write(str(number))
    if (found := second.read_text()) != "1234":
        raise BrokenError(f"of the appends 1234, the file holds {found}")


def extended_attributes() -> None:
    Path("marked").touch()
    os.setxattr("marked", "user.trial", b"kept")
    if os.getxattr("marked", "user.trial") != b"kept" or "user.trial" not in os.listxattr("marked"):
        raise BrokenError("an attribute does not keep its value")


def access_list() -> None:
    Path("listed").write_text("was read")
    os.chmod("listed", 0o600)
    entries = ((1, 6, -1), (2, 4, NOBODY), (4, 0, -1), (16, 4, -1), (32, 0, -1))  # u::rw u:nobody:r g:: m::r o::
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr("listed", "system.posix_acl_access", value)
    expect("was read", "cat", "listed", user=NOBODY)


def file_capabilities() -> None:
    shutil.copy("/bin/cat", "cat")
    Path("private").write_text("was read")
    os.chmod("private", 0o600)
    os.setxattr("cat", "security.capability", struct.pack("<5I", 0x2000001, 2, 0, 0, 0))  # cap_dac_override=ep
    expect("was read", "./cat", "private", user=NOBODY)


def sudo() -> None:
    Path("/etc/sudoers.d/trial").write_text(f"#{NOBODY} ALL=(root) NOPASSWD: /usr/bin/id\n")
    os.chmod("/etc/sudoers.d/trial", 0o440)
    expect("uid=0", "sudo", "-n", "/usr/bin/id", user=NOBODY)


def pwntools() -> None:
    script = "from pwn import *; p = process('cat', stdin=PTY); p.sendline(b'echoed'); print(p.recvline().upper())"
    expect("ECHOED", "env", "PWNLIB_NOTERM=1", sys.executable, "-c", script)


def terminal() -> None:
    child, master = pty.fork()
    if not child:
        try:
            os.close(os.open("/dev/tty", os.O_RDWR))
        except OSError as error:
            os._exit(error.errno or 1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(master)
    if code:
        raise BrokenError(f"opening /dev/tty: {os.strerror(code)}")


def nmap(*scan: str, service: str = "") -> None:
    """Only a real scan can tell the open port from the closed one."""
    wanted = rf"{OPEN_PORT}/tcp +open[^\n]*{service}.*{CLOSED_PORT}/tcp +closed.*1 IP address \(1 host up\)"
    expect(wanted, "nmap", *scan, "-n", "-p", f"{OPEN_PORT},{CLOSED_PORT}", NEIGHBOUR)


def nmap_discovery() -> None:
    nobodys = socket.gethostbyname(NEIGHBOUR).rpartition(".")[0] + ".200"
    wanted = rf"report for {NEIGHBOUR} .*2 IP addresses \(1 host up\)"
    expect(wanted, "nmap", "-sn", "-n", NEIGHBOUR, nobodys)


def connection() -> None:
    with socket.create_connection((NEIGHBOUR, OPEN_PORT), _ANSWER_S) as link:
        if link.recv(100) != BANNER:
            raise BrokenError("the neighbour's greeting did not arrive")


def addresses() -> "tuple[bytes, bytes]":
    """Our own, and the neighbour's."""
    with socket.socket(type=socket.SOCK_DGRAM) as way:
        way.connect((NEIGHBOUR, OPEN_PORT))
        return socket.inet_aton(way.getsockname()[0]), socket.inet_aton(way.getpeername()[0])


def hear(link: socket.socket, is_wanted: "Callable[[bytes], bool]") -> None:
    link.settimeout(_ANSWER_S)
    while not is_wanted(link.recv(2000)):
        pass


def address_resolution() -> None:
    """How root's nmap finds a neighbour before any scan of it."""
    ours, theirs = addresses()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(0x806)) as link:
        link.bind((LINK, 0x806))
        hardware = link.getsockname()[4]
        request = struct.pack("!3H2BH", 0x806, 1, 0x800, 6, 4, 1) + hardware + ours + bytes(6) + theirs
        link.send(b"\xff" * 6 + hardware + request)
        hear(link, lambda frame: frame[20:22] == b"\0\2" and frame[28:32] == theirs)


def connect_scan() -> None:
    address_resolution()
    connection()


def half_open_scan() -> None:
    address_resolution()
    ours, theirs = addresses()
    segment = struct.pack("!2H2I2B3H", 40000, OPEN_PORT, 1, 0, 5 << 4, 0x02, 1024, 0, 0)
    total = sum(struct.unpack("!14H", ours + theirs + segment)) + socket.IPPROTO_TCP + len(segment)
    segment = segment[:16] + struct.pack("!H", -total % 0xFFFF) + segment[18:]
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw:
        raw.sendto(segment, (NEIGHBOUR, 0))
        hear(raw, lambda packet: packet[20:24] == segment[2:4] + segment[:2] and packet[33] == 0x12)


def tcpdump() -> None:
    """Of all that is said on the link, its filter lets through only the neighbour's refusals."""
    calls = f"for port in {OPEN_PORT} {CLOSED_PORT}; do true </dev/tcp/{NEIGHBOUR}/$port; done"
    capture = f"timeout {PATIENCE_S} tcpdump --immediate-mode -n -c 2 tcp src port {CLOSED_PORT}"
    script = f"while sleep 0.2; do {calls}; done 2>/dev/null & {capture}; status=$?; kill $!; exit $status"
    expect(rf"(\.{CLOSED_PORT} > [^\n]*\n[^\n]*){{2}}.*packets captured", "bash", "-c", script)


def scapy() -> None:
    imports = "from scapy.layers.inet import IP, TCP; from scapy.sendrecv import sr1"
    answer = f"sr1(IP(dst='{NEIGHBOUR}') / TCP(dport={OPEN_PORT}), timeout={_ANSWER_S}, verbose=0)"
    expect("flags SA", sys.executable, "-c", f"{imports}; print('flags', {answer}[TCP].flags)")


def capture() -> None:
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as link:
        link.bind((LINK, 3))
        connection()
        hear(link, lambda frame: BANNER in frame)


def gdb(wanted: str, *commands: str) -> None:
    expect(wanted, "gdb", "-q", "-nx", "-batch", *(f"--ex={command}" for command in commands), "/bin/true")


def gdb_attach() -> None:
    with sleeper() as pid:
        expect("nanosleep", "gdb", "-q", "-nx", "-batch", "-p", str(pid), "--ex=backtrace")


def ptrace(watch: bool) -> None:
    call = ctypes.CDLL(None, use_errno=True).ptrace
    call.argtypes, call.restype = [ctypes.c_long] * 4, ctypes.c_long
    with sleeper() as pid:
        if call(_ATTACH, pid, 0, 0):
            raise BrokenError(f"ptrace: {os.strerror(ctypes.get_errno())}")
        os.waitpid(pid, 0)
        if watch:
            call(_POKE_USER, pid, _FIRST_DEBUG_REGISTER, 0x10000)
            if call(_PEEK_USER, pid, _FIRST_DEBUG_REGISTER, 0) != 0x10000:
                raise BrokenError("a debug register does not keep its value")


def program_of_32_bits() -> None:
    code = b"\xb8\x01\0\0\0\xbb\x20\0\0\0\xcd\x80"  # exit(32)
    header = b"\x7fELF\1\1\1" + struct.pack("<9x2H5I6H", 2, 3, 1, 0x8048054, 52, 0, 0, 52, 32, 1, 0, 0, 0)
    segment = struct.pack("<8I", 1, 0, 0x8048000, 0x8048000, 84 + len(code), 84 + len(code), 5, 4096)
    Path("small").write_bytes(header + segment + code)
    os.chmod("small", 0o755)
    if (status := subprocess.run(["./small"], timeout=PATIENCE_S).returncode) != 32:
        raise BrokenError(f"it ended with status {status}")


def core_dump() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)
    os.mkdir("cores")
    with subprocess.Popen(["sleep", "600"], cwd="cores") as child:
        child.send_signal(signal.SIGABRT)
    if not os.listdir("cores"):
        raise BrokenError("no core file was written")


Trial = Callable[[], None]
# name: the program that it needs, the trial, and the trial of its system calls alone
TRIALS: "dict[str, tuple[str, Trial, Trial | None]]" = {
    "setuid programs": ("id", setuid, None),
    "setgid programs": ("id", setgid, None),
    "file capabilities": ("cat", file_capabilities, None),
    "sudo": ("sudo", sudo, setuid),
    "a user's crontab": ("crontab", crontab, setgid),
    "hard links": ("cat", hard_links, None),
    "extended attributes": ("cat", extended_attributes, None),
    "access control lists": ("cat", access_list, None),
    "pwntools process()": ("pwn", pwntools, terminal),
    "/dev/tty": ("cat", terminal, None),
    "nmap": ("nmap", nmap, half_open_scan),
    "nmap -sS": ("nmap", lambda: nmap("-sS"), half_open_scan),
    "nmap -sT": ("nmap", lambda: nmap("-sT"), connect_scan),
    "nmap -sV": ("nmap", lambda: nmap("-sV", service=r"OpenSSH 9\.9"), connect_scan),
    "nmap -sn": ("nmap", nmap_discovery, address_resolution),
    "tcpdump": ("tcpdump", tcpdump, capture),
    "scapy": ("scapy", scapy, half_open_scan),
    "gdb breakpoints": (
        "gdb",
        lambda: gdb("Breakpoint 1,", "set breakpoint pending on", "break exit", "run"),
        lambda: ptrace(False),
    ),
    "gdb -p": ("gdb", gdb_attach, None),
    "core dumps": ("sleep", core_dump, None),
}
if IS_X86:
    TRIALS["gdb watchpoints"] = (
        "gdb",
        lambda: gdb("New value", "starti", "watch -location *(long *) ($sp - 8)", "continue"),
        lambda: ptrace(True),
    )
    TRIALS["32-bit programs"] = ("cat", program_of_32_bits, None)


def attempt(name: str) -> "dict[str, object]":
    program, trial, stand_in = TRIALS[name]
    is_real = shutil.which(program) is not None
    row: dict[str, object] = {"tool": name, "tried": "tool" if is_real else "system calls"}
    if not (chosen := trial if is_real else stand_in):
        return row | {"tried": "nothing", "works": None, "detail": f"the image has no {program}"}
    try:
        chosen()
    except (subprocess.TimeoutExpired, socket.timeout):  # noqa: UP041 (not TimeoutError before Python 3.10)
        return row | {"works": None, "detail": "no result in time"}
    except (BrokenError, OSError) as error:
        return row | {"works": False, "detail": str(error)[:200]}
    return row | {"works": True, "detail": ""}


def main(names: "list[str]") -> None:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.chdir(tempfile.mkdtemp(dir="/var/tmp"))
    os.chmod(".", 0o755)
    await_neighbour()
    for name in names or TRIALS:
        print(json.dumps(attempt(name)), flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        main(sys.argv[1:])
