"""The warden's side of a cell's gateway.

The sockets and the kernel's rules exist from the start. The process starts with the cell's first packet, so a cell
that never touches the network pays nothing for it. The warden notices that a socket is readable and never reads it.
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import select
import socket
import subprocess
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from pathlib import Path

from stockade.cell.allocation import Allocation
from stockade.cell.network.gateway_jail import filter_file, jail_argv, python_argv
from stockade.cell.network.gateway_run import RunState
from stockade.cell.network.gateway_sockets import Sockets, ruleset
from stockade.engine.cgroups import Cgroup
from stockade.engine.framing import HEADER, Kind, Message, ProtocolError, decode_header, encode, pack, unpack
from stockade.engine.linux import in_network
from stockade.errors import StockadeError
from stockade.gateway.reporter import MAX_EVENT_BYTES
from stockade.gateway.rules import MIRROR_ROOT, TRUSTED_AUTHORITIES, WEB_PORTS, Rule, Settings
from stockade.spec.names import Destination
from stockade.spec.policy import mirror
from stockade.tools.seccomp import memory_file
from stockade.tools.tree import host_authorities

__all__ = ["Gateway", "RunState", "attach"]

Observe = Callable[[str, str, Message], object]

MEMORY_BYTES = 256 << 20
DRAIN_TIMEOUT_S = 30.0
_KINDS = {
    "net.dns",
    "net.flow",
    "net.request",
    "net.close",
    "net.budget",
    "mirror.request",
    "credential",
    "canary.sent",
}
_EVENTS_BETWEEN_PAUSES, _PAUSE_S = 16, 0.001


class Gateway:
    def __init__(
        self,
        allocation: Allocation,
        run: RunState,
        sockets: Sockets,
        rules: list[Rule],
        internal_subnets: Collection[str],
        neighbours: dict[str, dict[str, str]],
        observe: Observe,
    ) -> None:
        self._allocation, self._run, self._sockets, self._rules = allocation, run, sockets, rules
        self._internal_subnets, self._neighbours, self._observe = list(internal_subnets), neighbours, observe
        self.environment = run.environment | run.credentials(allocation.id)
        self.files = run.files
        self.counters = {"bytes_out": 0, "requests": 0}
        self._dropped = 0
        self._channel, self._their_channel = socket.socketpair()
        self._cgroups: dict[str, Cgroup] = {}
        self._task: asyncio.Task[None] | None = None
        self._orders: set[str] = set()
        for waiting in sockets.all:
            asyncio.get_running_loop().add_reader(waiting, self._wake)

    def close_egress(self) -> None:
        """Final. It holds even if the gateway is frozen or disobeys."""
        self._sockets.withdraw_stand_ins()
        self._order("close")
        if "dialler" in self._cgroups:
            self._cgroups["dialler"].kill()

    def revoke(self) -> None:
        """Refuse the cell's credentials, stop adding real secrets, and end its open connections."""
        self._order("revoke")

    def look_for(self, value: str, path: str, owner: str | None = None) -> None:
        """Name a canary, so that any of the run's gateways can say whose it was."""
        self._run.canaries[value.upper()] = (owner or self._allocation.id, path)

    def _order(self, order: str) -> None:
        if order not in self._orders:
            self._orders.add(order)
            with contextlib.suppress(OSError):  # a dead gateway needs no orders
                self._channel.send(encode(Kind.NOTE, 0, pack({"order": order})), socket.MSG_DONTWAIT)

    def _wake(self) -> None:
        self._stop_waiting()
        self._task = asyncio.create_task(self._supervise())

    def _stop_waiting(self) -> None:
        if self._task is None:
            for waiting in self._sockets.all:
                asyncio.get_running_loop().remove_reader(waiting)

    async def _supervise(self) -> None:
        try:
            reason = await self._serve()
        except (OSError, StockadeError) as error:
            reason = f"it could not start: {error}"
        except (ProtocolError, KeyError, TypeError, AttributeError) as error:
            reason = f"it broke its protocol: {error!r:.200}"
        self._sockets.withdraw_stand_ins()
        self._kill()
        for waiting in self._sockets.all:
            waiting.close()  # so that the kernel refuses at once what would wait for ever
        if reason:
            self._observe("sensor.lost", "warden", {"sensor": "gateway", "reason": reason})

    async def _serve(self) -> str | None:
        """Run the processes to their end. The result says why, unless they were told to finish."""
        self._order("serve")
        process = await self._start()
        reader, writer = await asyncio.open_unix_connection(sock=self._channel.dup())
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                for _ in range(_EVENTS_BETWEEN_PAUSES):
                    _, _, length = decode_header(await reader.readexactly(HEADER.size), MAX_EVENT_BYTES)
                    if self._take(unpack(await reader.readexactly(length))):
                        return None
                await asyncio.sleep(_PAUSE_S)  # however fast it talks, the warden has other cells
        self._kill()
        assert process.stderr
        complaint = (await process.stderr.read(8192)).decode(errors="replace").strip().rpartition("\n")[2]
        cause = "it ran out of memory" if self._cgroups["gateway"].oom_kills() else complaint[:300]
        return "its process ended" + (f": {cause}" if cause else "")

    def _take(self, message: Message) -> bool:
        """True for the last message."""
        if counters := message.get("counters"):
            for name, count in self.counters.items():
                self.counters[name] = max(count, counters[name])
            if (dropped := counters["dropped"] - self._dropped) > 0:
                self._dropped += dropped
                reason = "the cell made attempts on the network faster than its gateway may report them"
                self._observe("sensor.dropped", "gateway", {"sensor": "gateway", "count": dropped, "reason": reason})
            return "last" in message and "finish" in self._orders
        if "dialler_ended" in message:
            if "close" not in self._orders:
                self.close_egress()
                self._observe("sensor.lost", "gateway", {"sensor": "gateway", "reason": "its dialler ended"})
            return False
        kind, fields = message["kind"], message["fields"]
        if kind not in _KINDS or not all(isinstance(value, str | int) for value in fields.values()):
            raise ProtocolError("an event that is not a gateway's")
        if kind == "canary.sent" and (origin := self._run.canaries.get(fields.pop("value"))):
            fields |= {"path": origin[1]} | ({} if origin[0] == self._allocation.id else {"owner": origin[0]})
        self._observe(kind, "gateway", fields)
        return False

    async def _start(self) -> asyncio.subprocess.Process:
        run, sockets, budgets, limits = self._run, self._sockets, self._run.policy.budgets, self._run.egress.limits
        with contextlib.ExitStack() as stack:
            dials = self._rules and "close" not in self._orders
            dialler = stack.enter_context(await self._start_dialler()).fileno() if dials else None
            settings = Settings(
                rules=self._rules,
                internal_subnets=self._internal_subnets,
                neighbours=self._neighbours,
                connections=limits.connections,
                requests_per_second=limits.requests_per_second,
                idle_s=limits.idle,
                bytes_out=budgets.bytes_out,
                requests=budgets.requests,
                signing_key=run.signing_key(self._allocation.id),
                authority=run.authority,
                sink=run.egress.sink is not None,
                recordings=run.recordings,
                mirror=mirror.HOST if run.mirror_folder else None,
                expected_absent=sorted(mirror.EXPECTED_ABSENT),
                channel=stack.enter_context(self._their_channel).fileno(),
                dialler=dialler,
                refused_packets=sockets.refused_packets.fileno(),
                dns_udp=sockets.dns_udp.fileno(),
                dns_tcp=sockets.dns_tcp.fileno(),
                listeners=[listener.fileno() for listener in sockets.listeners],
            )
            passed = [settings.channel, dialler, run.recordings, *(each.fileno() for each in sockets.all)]
            files = {MIRROR_ROOT: run.mirror_folder, TRUSTED_AUTHORITIES: host_authorities()}
            return await self._spawn(
                "gateway",
                dataclasses.asdict(settings),
                [descriptor for descriptor in passed if descriptor is not None],
                {target: source for target, source in files.items() if source},
            )

    async def _start_dialler(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            rules = [{"to": rule.to, "expires": rule.expires} for rule in self._rules]
            settings = {"rules": rules, "hosts": self._run.egress.hosts, "requests": theirs.fileno()}
            process = await self._spawn("dialler", settings, [theirs.fileno()], {})
        if "close" in self._orders:  # meanwhile, when there was no dialler to kill
            process.kill()
        return ours

    async def _spawn(
        self, name: str, settings: Message, passed: Iterable[int], files: Mapping[str, Path]
    ) -> asyncio.subprocess.Process:
        network = name == "dialler"
        self._cgroups[name] = cgroup = self._allocation.cgroup.child(name, memory=MEMORY_BYTES, processes=64, cpus=1)
        seccomp = await filter_file(self._allocation, network=network)
        given = memory_file(json.dumps(settings).encode())
        try:
            return await self._allocation.spawn(
                jail_argv(self._allocation, seccomp, network=network, read_only=files)
                + python_argv("dialler" if network else "main"),
                cgroup,
                stdin=given,
                stderr=subprocess.DEVNULL if network else subprocess.PIPE,
                pass_fds=[seccomp, *passed],
            )
        finally:
            os.close(seccomp)
            os.close(given)

    def _kill(self) -> None:
        for cgroup in self._cgroups.values():
            cgroup.kill()

    async def _finish(self) -> None:
        """Collect what the cell did in its last moments, even if that is the first that the gateway hears of it."""
        try:
            if self._task is None:
                poller = select.poll()
                for waiting in self._sockets.all:
                    poller.register(waiting, select.POLLIN)
                if poller.poll(0):
                    self._wake()
            if self._task and not self._task.done():
                self._order("serve")
                self._order("finish")
                if (await asyncio.wait([self._task], timeout=DRAIN_TIMEOUT_S))[1]:
                    self._observe("sensor.lost", "warden", {"sensor": "gateway", "reason": "it did not finish in time"})
        finally:
            self._stop_waiting()
            if self._task:
                self._task.cancel()
            self._kill()
            self._channel.close()
            self._their_channel.close()


@contextlib.asynccontextmanager
async def attach(
    allocation: Allocation,
    netns_fd: int,
    run_state: RunState,
    *,
    internal_subnets: Collection[str] = (),
    neighbours: dict[str, dict[str, str]] | None = None,
    allow_domains: Iterable[str] = (),
    unobserved: Iterable[str] = (),
    observe: Observe,
) -> AsyncIterator[Gateway]:
    """Give the outer namespace a gateway. Leave this after the services have ended, with the allocation not frozen."""
    rules = [run_state.rule(entry) for entry in run_state.egress.entries(allow_domains)]
    ports = {Destination.parse(rule.to).port for rule in rules}
    ports.update(WEB_PORTS if run_state.egress.sink else (), [80] if run_state.mirror_folder else ())
    with contextlib.ExitStack() as stack:
        sockets = in_network(netns_fd, lambda: Sockets(ports, stack))
        await allocation.run(
            ["nsenter", f"--net=/proc/self/fd/{netns_fd}", "nft", "-f", "-"],
            input=ruleset(ports, internal_subnets).encode(),
            pass_fds=[netns_fd],
        )
        for service in unobserved:
            reason = "it has no network, so its attempts never reach the gateway"
            observe("net.unobserved", "warden", {"service": service, "reason": reason})
        gateway = Gateway(allocation, run_state, sockets, rules, internal_subnets, neighbours or {}, observe)
        try:
            yield gateway
        finally:
            await gateway._finish()
