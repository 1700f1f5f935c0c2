"""A small internet of our own. Its namespaces have no link to this machine's, whatever addresses they use.

workload ── outer (gateway's sockets)        host (warden, dialler) ── internet (servers, resolver)
"""

import asyncio
import contextlib
import os
import subprocess
import threading
import time
from pathlib import Path

from stockade.cell.network.gateway import RunState, attach
from stockade.engine import linux
from stockade.inputs.policy_files import gather
from stockade.spec.document import parse
from stockade.spec.home import Home
from stockade.spec.policy.policy import Policy
from stockade.warden.ledger import Ledger
from tests.gateway.servers import Servers
from tests.wardens import lend_tools, running_warden

PUBLIC, PUBLIC6, PRIVATE, HOST_OWN = "44.77.0.2", "2a77::2", "10.77.0.2", "44.77.0.1"
INTERNAL = "172.30.0.2"
ZONE = {
    "files.example.test": [PUBLIC],
    "other.example.test": [PUBLIC],
    "a.wild.example.test": [PUBLIC],
    "a.b.wild.example.test": [PUBLIC],
    "six.example.test": [PUBLIC6],
    "inward.example.test": [PRIVATE],
    "mixed.example.test": [PUBLIC, PRIVATE],
    "self.example.test": [HOST_OWN],
    "absent.example.test.searched.test": [PUBLIC],
}
_MS_REC, _MS_PRIVATE = 1 << 14, 1 << 18


def ip(namespace, commands):
    linux.in_network(namespace, lambda: subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True))


def link(near, near_name, far, far_name):
    ip(near, f"link add {near_name} type veth peer name {far_name} netns /proc/{os.getpid()}/fd/{far}")
    for namespace, name in ((near, near_name), (far, far_name)):
        ip(namespace, f"link set lo up\nlink set {name} up")


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "what was expected never happened"
        time.sleep(0.01)
    return result


class World:
    """Its event loop plays the warden, in a thread that lives in the `host` namespace and uses our resolver."""

    def __init__(self, folder: Path):
        self.folder, self.home = folder, Home(folder / "home")
        lend_tools(self.home)
        self.host, self.internet = linux.new_network(), linux.new_network()
        link(self.host, "wan", self.internet, "lan")
        for namespace, name, last in ((self.host, "wan", 1), (self.internet, "lan", 2)):
            addresses = (f"44.77.0.{last}/24", f"10.77.0.{last}/24", f"2a77::{last}/64 nodad")
            ip(namespace, "\n".join(f"address add {address} dev {name}" for address in addresses))
        self.servers = linux.in_network(self.internet, lambda: Servers(folder, ZONE, PUBLIC))
        (folder / "host-resolv.conf").write_text(f"nameserver {PUBLIC}\nsearch searched.test\n")
        (folder / "cell-resolv.conf").write_text("nameserver 169.254.77.1\n")
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self.call(self._move_in)
        self.ledger = Ledger(self.home)

    def _move_in(self):
        linux.checked(linux.libc.setns(self.host, linux.CLONE_NEWNET), "setns")
        linux.checked(linux.libc.unshare(linux.CLONE_NEWNS), "unshare")
        linux.mount("none", "/", flags=_MS_REC | _MS_PRIVATE)
        linux.mount(self.folder / "host-resolv.conf", "/etc/resolv.conf", flags=linux.MS_BIND)

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(120)

    def call(self, function, *arguments):
        async def called():
            return function(*arguments)

        return self.wait(called())

    @contextlib.contextmanager
    def warden(self, home):
        """A real warden whose host is ours."""
        with contextlib.ExitStack() as stack:
            yield self.call(stack.enter_context, running_warden(home))

    def run_state(self, **policy):
        policy = parse(Policy, policy, "the test")
        return RunState(policy, self.home, gather(policy.egress))

    @contextlib.contextmanager
    def cell(self, run=None, allow_domains=(), **policy):
        cell = PlainCell(self)
        try:
            self.wait(cell.start(run or self.run_state(**policy), allow_domains))
            yield cell
        finally:
            self.wait(cell.stack.aclose())
        assert cell.allocation.teardown["verified"], cell.allocation.teardown

    def close(self):
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        self.servers.close()
        self.ledger.cgroup.destroy()
        os.close(self.host)
        os.close(self.internet)


class PlainCell:
    """A cell's two namespaces and its real gateway, with the host's own programs as the workload."""

    def __init__(self, world):
        self.world, self.events, self.stack = world, [], contextlib.AsyncExitStack()
        self.outer, self.inner = linux.new_network(), linux.new_network()
        self.stack.callback(os.close, self.outer)
        self.stack.callback(os.close, self.inner)
        link(self.outer, "cell0", self.inner, "uplink")
        for namespace, name, own, peer in ((self.outer, "cell0", 1, 2), (self.inner, "uplink", 2, 1)):
            ip(
                namespace,
                f"address add 169.254.77.{own}/30 dev {name}\naddress add fd53:7ade::{own}/64 dev {name} nodad\n"
                f"route add default via 169.254.77.{peer}\nroute add ::/0 via fd53:7ade::{peer}",
            )
        ip(self.inner, f"address add {INTERNAL}/32 dev lo")

    async def start(self, run, allow_domains):
        self.allocation = await self.stack.enter_async_context(self.world.ledger.allocation("a test"))
        self.gateway = await self.stack.enter_async_context(
            attach(
                self.allocation,
                self.outer,
                run,
                internal_subnets=["172.30.0.0/24"],
                allow_domains=allow_domains,
                observe=lambda kind, ring, fields: self.events.append((kind, fields)),
            )
        )

    def inside(self, function):
        return linux.in_network(self.inner, function)

    def run(self, *argv):
        bundle = self.world.folder / f"{self.allocation.id}.pem"
        own = self.gateway.files.get(self.gateway.environment.get("SSL_CERT_FILE"), b"")
        bundle.write_bytes(own or self.world.servers.authority_file.read_bytes())
        environment = {"PATH": os.environ["PATH"], **self.gateway.environment}
        environment |= dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"), str(bundle))
        resolver = ["--ro-bind", self.world.folder / "cell-resolv.conf", os.path.realpath("/etc/resolv.conf")]
        command = ["bwrap", "--dev-bind", "/", "/", *resolver, *argv]
        return self.inside(lambda: subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90))

    def curl(self, *arguments):
        return self.run("curl", "-sS", *arguments)

    def found(self, kind, **wanted):
        return [fields for seen, fields in list(self.events) if seen == kind and wanted.items() <= fields.items()]

    def saw(self, kind, **wanted):
        try:
            return eventually(lambda: self.found(kind, **wanted))[-1]
        except AssertionError:
            raise AssertionError(f"no {kind} with {wanted} in {self.events[-20:]}") from None

    def pid(self, name="gateway"):
        """The Python process in one of the two jails."""
        pids = self.allocation.cgroup.child(name).pids()
        return next(pid for pid in pids if Path(f"/proc/{pid}/comm").read_text().startswith("python"))
