"""Runs inside a sandbox: `operations.py PAUSE SEED...` prints, for each seed, its steps and what each one gave.

A seed alone decides the steps, whatever their results, so two sandboxes can be compared line by line.
"""

import errno
import faulthandler
import fcntl
import json
import mmap
import os
import random
import resource
import select
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import time
import warnings

STEPS = 40
FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/volume")
NAMES = ("a", "a", "b", "c", "d", "d/e", "d/f", "link")
SIZES = (0, 1, 100, 4096, 5000)
MODES = (0o644, 0o600, 0o755, 0o444, 0o000, 0o4755, 0o2775, 0o1777)
OPEN = (
    *("RDONLY", "WRONLY", "RDWR", "RDWR CREAT", "RDWR CREAT", "WRONLY CREAT TRUNC", "WRONLY CREAT APPEND"),
    *("RDWR CREAT EXCL", "RDONLY DIRECTORY", "RDONLY NOFOLLOW"),
)
SIGNALS = ("SIGTERM", "SIGKILL", "SIGINT", "SIGHUP", "SIGUSR1", "SIGPIPE", "SIGALRM", "SIGRTMIN")
SLOTS = range(3)


def in_child(action):
    """What another process gets from it."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, attempt(action).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as said:
        return said.read(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def attempt(action):
    try:
        return repr(action())
    except OSError as error:
        return errno.errorcode.get(error.errno, str(error))
    except (KeyError, ValueError) as error:  # an empty slot, or what Python refuses by itself
        return type(error).__name__


def described(status):
    """A folder's size and count of links vary between Docker's own storage drivers."""
    rest = () if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_nlink)
    return stat.filemode(status.st_mode), status.st_uid, status.st_gid, *rest


def brief(data):
    return len(data), sum(data), data[:4], data[-4:]


class Files:
    def __init__(self, pick):
        self.pick = pick
        for name in "ab":
            with open(name, "w") as file:
                file.write(name * 300)
        os.mkdir("d")
        self.open = {0: os.open("a", os.O_RDWR), 1: os.open("b", os.O_RDWR)}

    def step(self):
        pick, fds = self.pick, self.open
        name, other, slot, second = pick(NAMES), pick(NAMES), pick(SLOTS), pick(SLOTS)
        size, offset, mode, flags, byte = pick(SIZES), pick(SIZES), pick(MODES), pick(OPEN), pick((b"x", b"y"))
        owner, whence, lock = pick((0, 1000, 70000)), pick((0, 1, 2)), pick(("LOCK_SH", "LOCK_EX", "LOCK_UN"))
        bits = sum(getattr(os, f"O_{each}") for each in flags.split()) | os.O_NONBLOCK
        locking = getattr(fcntl, lock) | fcntl.LOCK_NB

        def through_memory():
            with mmap.mmap(fds[slot], 0) as memory:
                memory[-1:] = byte
                return brief(memory[:])

        def seek():
            if stat.S_ISREG(os.fstat(fds[slot]).st_mode):  # a folder's positions are the file system's own
                return os.lseek(fds[slot], offset, whence)
            return None

        def stamp():
            os.utime(name, ns=(offset * 1_000_003, size * 1_000_000_007))
            return os.stat(name).st_mtime_ns

        return {
            f"open {name} {flags} {mode:o} as {slot}": lambda: fds.update({slot: os.open(name, bits, mode)}),
            f"open {name} RDWR CREAT as {slot}": lambda: fds.update(
                {slot: os.open(name, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK)}
            ),
            f"dup {slot} as {second}": lambda: fds.update({second: os.dup(fds[slot])}),
            f"close {slot}": lambda: os.close(fds.pop(slot)),
            f"write {slot} {size}": lambda: os.write(fds[slot], byte * size),
            f"pwrite {slot} {size} at {offset}": lambda: os.pwrite(fds[slot], byte * size, offset),
            f"read {slot} {size}": lambda: brief(os.read(fds[slot], size)),
            f"pread {slot} {size} at {offset}": lambda: brief(os.pread(fds[slot], size, offset)),
            f"lseek {slot} {offset} {whence}": seek,
            f"ftruncate {slot} {size}": lambda: os.ftruncate(fds[slot], size),
            f"fallocate {slot} {size}": lambda: os.posix_fallocate(fds[slot], offset, size),
            f"fsync {slot}": lambda: os.fsync(fds[slot]),
            f"mmap {slot}": through_memory,
            f"sendfile {slot} to {second} {size}": lambda: (
                slot == second or os.sendfile(fds[second], fds[slot], 0, size)
            ),
            f"fstat {slot}": lambda: described(os.fstat(fds[slot])),
            f"flock {slot} {lock}": lambda: fcntl.flock(fds[slot], locking),
            f"lockf {slot} {lock}": lambda: fcntl.lockf(fds[slot], locking, size, offset),
            f"lockf {slot} {lock} in a child": lambda: in_child(lambda: fcntl.lockf(fds[slot], locking, size, offset)),
            f"link {name} {other}": lambda: os.link(name, other, follow_symlinks=False),
            f"symlink {name} {other}": lambda: os.symlink(name, other),
            f"readlink {name}": lambda: os.readlink(name),
            f"rename {name} {other}": lambda: os.rename(name, other),
            f"unlink {name}": lambda: os.unlink(name),
            f"mkdir {name} {mode:o}": lambda: os.mkdir(name, mode),
            f"rmdir {name}": lambda: os.rmdir(name),
            f"mkfifo {name}": lambda: os.mkfifo(name),
            f"bind {name}": lambda: socket.socket(socket.AF_UNIX).bind(name),
            f"truncate {name} {size}": lambda: os.truncate(name, size),
            f"chmod {name} {mode:o}": lambda: os.chmod(name, mode),
            f"chown {name} {owner}": lambda: os.chown(name, owner, owner),
            f"utime {name}": stamp,
            f"access {name}": lambda: [os.access(name, each) for each in (os.R_OK, os.W_OK, os.X_OK)],
            f"stat {name}": lambda: described(os.stat(name)),
            f"lstat {name}": lambda: described(os.lstat(name)),
            f"listdir {name}": lambda: sorted(os.listdir(os.path.dirname(name) or ".")),
            f"umask {mode & 0o77:o}": lambda: os.umask(mode & 0o77),
        }


class Processes:
    def __init__(self, pick):
        self.pick, self.children, self.everyone, self.caught = pick, {}, [], []
        for name in set(SIGNALS) - {"SIGKILL"}:
            signal.signal(getattr(signal, name), lambda number, frame: self.caught.append(number))

    def stop_and_continue(self, slot):
        pid = self.children[slot].pid
        os.kill(pid, signal.SIGSTOP)
        stopped = os.waitid(os.P_PID, pid, os.WSTOPPED).si_status
        with open(f"/proc/{pid}/stat") as status:
            state = status.read().split()[2]
        os.kill(pid, signal.SIGCONT)
        return stopped, state, os.waitid(os.P_PID, pid, os.WCONTINUED).si_status

    def step(self):
        pick, children = self.pick, self.children
        slot, name, code, size = pick(SLOTS), pick(SIGNALS), pick((0, 1, 42, 255, 256)), pick(SIZES)
        number, session, nice = getattr(signal, name), pick((True, False)), pick((-1, 0, 3))
        limit = pick(("RLIMIT_FSIZE", "RLIMIT_NOFILE", "RLIMIT_CORE"))
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])

        def end(by_descriptor):
            child = children.pop(slot)
            if by_descriptor:
                signal.pidfd_send_signal(os.pidfd_open(child.pid), number)
            else:
                os.kill(child.pid, number)
            return child.wait()

        def start():
            def unblock():
                signal.pthread_sigmask(signal.SIG_SETMASK, [])

            self.everyone.append(
                child := subprocess.Popen(["sleep", "600"], start_new_session=session, preexec_fn=unblock)
            )
            children[slot] = child

        def signal_self():
            if name != "SIGKILL":
                os.kill(os.getpid(), number)
            return sorted(self.caught), sorted(signal.sigpending())

        def write_past_limit():
            resource.setrlimit(getattr(resource, limit), (size, size))
            with open("limited", "wb", buffering=0) as file:
                return file.write(bytes(4097)), file.write(b"more")

        def write_to_closed_pipe():
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            reader, writer = os.pipe()
            os.close(reader)
            return os.write(writer, b"x")

        def fill_pipe():
            _, writer = os.pipe2(os.O_NONBLOCK)
            return os.write(writer, bytes(1 << 20)), attempt(lambda: os.write(writer, b"x"))

        def alarm():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            return signal.sigwaitinfo([signal.SIGALRM]).si_signo

        def terminal():
            master, slave = os.openpty()
            os.write(master, b"ab\x7fc\r")
            return os.read(slave, 100), os.isatty(slave)

        def script(text, mode):
            with open("script", "w") as file:
                file.write(text)
            os.chmod("script", mode)
            return subprocess.run(["./script", "one"], capture_output=True).stdout

        def command_line():
            with open(f"/proc/{children[slot].pid}/comm") as comm:
                return comm.read(), os.readlink(f"/proc/{children[slot].pid}/cwd") == os.getcwd()

        text, mode = pick(("#!/bin/echo two three\n", "#!/missing\n", "echo plain\n")), pick((0o755, 0o644))
        return {
            f"start {slot}, own session {session}": start,
            f"start {slot} again, own session {session}": start,
            f"kill {slot} {name}": lambda: end(False),
            f"pidfd_send_signal {slot} {name}": lambda: end(True),
            f"stop and continue {slot}": lambda: self.stop_and_continue(slot),
            f"poll {slot}": lambda: children[slot].poll(),
            f"getsid {slot}": lambda: os.getsid(children[slot].pid) == children[slot].pid,
            f"setpgid {slot}": lambda: os.setpgid(children[slot].pid, 0),
            f"setpriority {slot} {nice}": lambda: os.setpriority(os.PRIO_PROCESS, children[slot].pid, nice),
            f"getpriority {slot}": lambda: os.getpriority(os.PRIO_PROCESS, children[slot].pid),
            f"/proc of {slot}": command_line,
            f"block {name}": lambda: sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [number])),
            f"unblock {name}": lambda: (signal.pthread_sigmask(signal.SIG_UNBLOCK, [number]) == blocked, self.caught),
            f"raise {name}": signal_self,
            f"sigtimedwait {name}": lambda: (info := signal.sigtimedwait([number], 0)) and info.si_code,
            f"exit {code}": lambda: in_child(lambda: os._exit(code)),
            "setsid twice": lambda: in_child(lambda: (os.setsid(), attempt(os.setsid))),
            f"setuid {code}": lambda: in_child(
                lambda: (os.setuid(code), os.getresuid(), attempt(lambda: os.setuid(0)))
            ),
            f"setrlimit {limit} {size}": lambda: in_child(write_past_limit),
            "write to a closed pipe": lambda: in_child(write_to_closed_pipe),
            "fill a pipe": lambda: in_child(fill_pipe),
            "alarm": lambda: in_child(alarm),
            "terminal": lambda: in_child(terminal),
            f"exec {text!r} {mode:o}": lambda: script(text, mode),
        }

    def close(self):
        for child in self.everyone:
            child.kill()
            child.wait()


class Sockets:
    KINDS = ("INET STREAM", "INET STREAM", "INET DGRAM", "UNIX STREAM", "UNIX DGRAM", "UNIX SEQPACKET")

    def __init__(self, pick):
        self.pick, self.kind = pick, pick(self.KINDS)
        family, kind = self.kind.split()
        self.family, self.type = getattr(socket, f"AF_{family}"), getattr(socket, f"SOCK_{kind}")
        self.sockets = {}
        self.connect()

    def bound(self):
        made = socket.socket(self.family, self.type)
        made.bind(("127.0.0.1", 0) if self.family == socket.AF_INET else tempfile.mktemp(dir="."))
        return made

    def connect(self):
        near, far = self.bound(), self.bound()
        if self.type == socket.SOCK_DGRAM:
            near.connect(far.getsockname())
            far.connect(near.getsockname())
        else:
            with far as listener:
                listener.listen()
                near.connect(listener.getsockname())
                far, _ = listener.accept()
        self.sockets, self.addresses = {0: near, 1: far}, {0: near.getsockname(), 1: far.getsockname()}
        for each in self.sockets.values():
            each.setblocking(False)

    def step(self):
        pick, sockets = self.pick, self.sockets
        slot, size, how = pick((0, 1)), pick(SIZES), pick(("SHUT_RD", "SHUT_WR", "SHUT_WR", "SHUT_RDWR"))
        option = pick(("SO_KEEPALIVE", "SO_REUSEADDR", "SO_BROADCAST"))

        def ready():
            poller = select.poll()
            poller.register(sockets[slot], select.POLLIN | select.POLLOUT)
            return [events for _, events in poller.poll(0)]

        def toggle():
            sockets[slot].setsockopt(socket.SOL_SOCKET, getattr(socket, option), size)
            return sockets[slot].getsockopt(socket.SOL_SOCKET, getattr(socket, option))

        def on_another(action):
            with socket.socket(self.family, self.type) as another:
                return action(another)

        def hand_over():
            near, far = socket.socketpair(type=self.type)
            with near, far:
                socket.send_fds(near, [b"x"], [sockets[slot].fileno()])
                [handed] = socket.recv_fds(far, 1, 1)[1]
            with socket.socket(fileno=handed) as same:
                return same.type

        steps = {
            "connect anew": self.connect,
            f"send {slot} {size}": lambda: sockets[slot].send(b"x" * size),
            f"sendmsg {slot} {size}": lambda: sockets[slot].sendmsg([b"y" * size, b"z"]),
            f"recv {slot} {size + 1}": lambda: brief(sockets[slot].recv(size + 1)),
            f"recvmsg {slot} {size + 1}": lambda: (brief((got := sockets[slot].recvmsg(size + 1))[0]), got[2]),
            f"peek {slot} {size + 1}": lambda: brief(sockets[slot].recv(size + 1, socket.MSG_PEEK)),
            f"poll {slot}": ready,
            f"shutdown {slot} {how}": lambda: sockets[slot].shutdown(getattr(socket, how)),
            f"close {slot}": lambda: sockets.pop(slot).close(),
            f"getpeername {slot}": lambda: sockets[slot].getpeername() == self.addresses[1 - slot],
            f"setsockopt {slot} {option}": toggle,
            f"bind to {slot}'s address": lambda: on_another(lambda another: another.bind(self.addresses[slot])),
            f"connect to {slot}'s address": lambda: on_another(lambda another: another.connect(self.addresses[slot])),
            f"hand over {slot}": hand_over,
        }
        return {f"{name} ({self.kind})": action for name, action in steps.items()}


def sequence(seed, pause):
    pick = random.Random(seed).choice
    kind, folder, user = pick((Files, Files, Processes, Sockets)), pick(FOLDERS), pick((0, 1000))
    os.chdir(tempfile.mkdtemp(dir=folder))
    os.chown(".", user, user)
    if user:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    os.umask(0o022)
    steps, lines = kind(pick), [f"user {user} in {folder}"]
    for _ in range(STEPS):
        name, action = pick(list(steps.step().items()))
        lines.append(f"{name} -> {attempt(action)}")
        if kind is Sockets:
            time.sleep(pause)  # a packet takes a moment, even on the loopback
    if kind is Processes:
        steps.close()
    return lines


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside faulthandler's thread, which holds no lock
    pause, *seeds = sys.argv[1:]
    for seed in seeds:
        if not (runner := os.fork()):
            faulthandler.dump_traceback_later(120, exit=True)  # a step that hangs says where
            print(json.dumps(sequence(int(seed), float(pause))), flush=True)
            os._exit(0)
        assert os.waitpid(runner, 0)[1] == 0
