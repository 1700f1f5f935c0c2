"""Watches what happens inside a cell's services, from outside them. docs/watching.md says what each one sees."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stockade.engine import capabilities
from stockade.engine.cgroups import Cgroup
from stockade.engine.sensors.btf import kernel_layout
from stockade.engine.sensors.changes import Changes
from stockade.engine.sensors.kernel import Kernel
from stockade.engine.sensors.reads import Reads
from stockade.engine.sensors.refusals import CORE_DUMP, UNCONFINED, Refusals
from stockade.engine.sensors.report import Paths, Report, Source
from stockade.engine.sensors.slowness import NOTABLE_S, Slowness
from stockade.engine.sensors.trace import Listener, Sink
from stockade.engine.sensors.tree import Tree
from stockade.engine.streams import LongNoteError

HEARTBEAT_S = 1.0
# Waking for each record would cost the workload more than the records do. A marked file's read ends the wait early.
GATHER_S = 0.04
REST_S = 0.002  # the least wait, so that no workload can keep this thread spinning
MAX_EVENTS_IN_NOTE = 128
# How long a sandbox may outlive its trace socket before that counts as a lost sensor, and not as the sandbox's end.
_LAST_BREATH_S = 5.0
_NAMES = {Listener: "trace", Sink: "trace", Kernel: "kernel", Reads: "reads", Changes: "changes"}


class Sensors:
    """One engine's sensors, and the thread that serves them. They last as long as the engine's process.

    A sensor that fails is reported as lost.
    """

    def __init__(self, settings: dict[str, Any], emit: Callable[[dict[str, Any]], None]) -> None:
        self._settings, self._emit = settings, emit
        self._layout: dict[str, int] | None = settings.get("layout")
        self._canaries: dict[str, str] = settings.get("canaries", {})
        self._report = Report(self._canaries, settings.get("forbidden", ()), settings.get("walls", ()))
        self._lock = threading.Lock()
        self._sources: dict[int, Source] = {}
        self._trees: dict[str, Tree] = {}
        self._refusals: dict[str, Refusals] = {}
        self._limits: dict[str, dict[str, Callable[[], int]]] = {}  # how often each service has met each
        self._slowness: dict[str, Slowness] = {}
        self._listeners: dict[str, Listener] = {}
        self._sandboxes: dict[str, int] = {}  # each one's process, as a descriptor
        self._hung_up: dict[str, float] = {}
        self._restarted: set[str] = set()
        self._kernel: Kernel | None = None
        self._reads: Reads | None = None
        self._changes: Changes | None = None
        self._all, self._urgent = select.epoll(), select.epoll()
        threading.Thread(target=self._serve, name="sensors", daemon=True).start()

    def expect(self, service: dict[str, Any], cgroup: Cgroup, oom_kills: Callable[[], int]) -> None:
        """Learn what a service's task gave it, and what holds it to its budgets. Call after `plant`."""
        name, granted = service["name"], capabilities.of_service(service)
        if service["privileged"] or service["seccomp_unconfined"]:
            granted |= {UNCONFINED}
        if service["ulimits"].get("core", [0])[0]:
            granted |= {CORE_DUMP}
        with self._lock:
            self._refusals[name] = Refusals(self._trees[name], service["runtime"] == "runsc", granted)
            self._limits[name] = {"memory": oom_kills, "processes": cgroup.refused_forks}
            self._slowness[name] = Slowness(cgroup)

    def runsc_flags(self, service: str, directory: Path) -> list[str]:
        """Listen for a sandbox that is about to start. `directory` is one that only root can enter."""
        with self._lock:
            listener = Listener(self._report, service, self._refusals[service], directory, self._follow)
            self._listeners[service] = listener
            self._follow(listener)
        return [f"--pod-init-config={listener.config}"]

    def study_kernel(self) -> None:
        """Do ahead what `attach` needs under runc. Should it fail, `attach` tries again and says why."""
        with self._lock, contextlib.suppress(OSError):
            self._kernel_layout()

    def plant(self, service: str, root: Path, id_base: int, mounts: Mapping[str, Path | None] | None = None) -> None:
        """Write the canaries and mark them, before the service starts. Raises OSError if one cannot be planted."""
        tree = self._trees[service] = Tree(service, id_base, {**(mounts or {}), "/": root})
        for path, content in self._canaries.items():
            tree.plant(path, content.encode())
        with self._lock:
            for path in self._canaries:
                self._report.add("canary.planted", "reads", service, path=path)
            if self._report.watches_paths:
                with self._starting("reads", service):
                    if self._reads is None:
                        self._follow(reads := Reads(self._report, id_base), urgent=True)
                        self._reads = reads
                    self._reads.follow(tree)

    def attach(self, service: str, pid: int, root: Path) -> None:
        """`pid` is the container's init under runc, and the sandbox under gVisor. No workload has run yet."""
        tree = self._trees[service]
        with self._lock:
            if listener := self._listeners.get(service):
                self._slowness[service].sandbox = pid
                with self._starting("trace", service):
                    if listener.sink is None:
                        raise OSError("runsc did not connect to its sink")
                    self._sandboxes[service] = os.pidfd_open(pid)
                    listener.sink.widen(pid, self._sandboxes[service])
            else:
                with self._starting("kernel", service):
                    if self._kernel is None:
                        self._follow(kernel := Kernel(self._report, self._kernel_layout()))
                        self._kernel = kernel
                    self._kernel.follow(service, pid, self._refusals[service])
                if self._reads:
                    self._reads.under_runc.add(service)
            if service in self._restarted:
                self._send()
                return
            with self._starting("changes", service):
                if self._changes is None:
                    notable = Paths(self._settings.get("notable", ()))
                    self._follow(changes := Changes(self._report, tree.id_base, notable))
                    self._changes = changes
                self._changes.follow(tree, root)
            self._send()

    def detach(self, service: str) -> None:
        """Take the last of a container that has ended, so that the service's next one can be attached."""
        with self._lock:
            listener = self._listeners.pop(service, None)
            self._gather(summarise=False)
            while listener and listener.sink in self._sources.values():
                self._gather(summarise=False)
            self._hung_up.pop(service, None)
            self._slowness[service].sandbox = None
            if service in self._sandboxes:
                os.close(self._sandboxes.pop(service))
            if self._kernel:
                self._kernel.forget(service)
            self._restarted.add(service)

    def adopt_init(self, service: str, start: Callable[[], int]) -> None:
        """`start` runs a later init and gives its pid. What that does to set up is not the workload's doing either."""
        if listener := self._listeners.get(service):
            pid = start()  # gVisor would wait for us, were the lock held
            with self._lock:
                self._gather(summarise=False)
                if listener.sink:
                    listener.sink.processes.adopt(pid)
            return
        with self._lock:
            pid = start()
            for _ in ("for runc's calls", "for init's, since an exec ends the trust"):
                if self._kernel:
                    self._kernel.adopt(service, pid)
                self._gather(summarise=False)

    def flush(self) -> None:
        """Emit what has happened so far, so that it reaches the warden ahead of whatever the caller sends next."""
        with self._lock:
            self._gather(summarise=True)

    def forget_changes(self) -> None:
        """Have each file's next change reported, however lately its last one was."""
        with self._lock:
            if self._changes:
                self._changes.forget()

    def check_budgets(self) -> None:
        """Note each service that the kernel has refused memory or processes. The heartbeat does so too."""
        with self._lock:
            self._check_budgets()

    def _check_budgets(self) -> None:
        for service, limits in self._limits.items():
            for resource, count in limits.items():
                with contextlib.suppress(OSError):
                    if count():
                        self._report.once("resource.limit", "kernel", service, resource, resource=resource)

    def _check_speed(self) -> None:
        for service, slowness in self._slowness.items():
            with contextlib.suppress(OSError):
                slowness.measure()
            if slowness.seconds >= NOTABLE_S:
                self._report.once("box.slowed", "trace", service, None)

    def _kernel_layout(self) -> dict[str, int]:
        self._layout = self._layout or kernel_layout()
        return self._layout

    @contextlib.contextmanager
    def _starting(self, sensor: str, service: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._report.add("sensor.lost", sensor, service, reason=f"it could not start: {error}")
        else:
            self._report.add("sensor.start", sensor, service)

    def _follow(self, source: Source, urgent: bool = False) -> None:
        self._sources[source.fileno()] = source
        self._all.register(source, select.EPOLLIN)
        # runsc waits for its connection to be taken, and so does the cell's start.
        if urgent or isinstance(source, Listener):
            self._urgent.register(source, select.EPOLLIN)

    def _serve(self) -> None:
        beat_at = 0.0
        while True:
            self._all.poll(max(beat_at - time.monotonic(), 0))
            with self._lock:
                is_due = time.monotonic() >= beat_at
                if is_due:
                    self._check_hung_up()
                    self._check_budgets()
                    self._check_speed()
                is_busy = self._gather(summarise=is_due)
                if is_due:
                    beat_at = time.monotonic() + HEARTBEAT_S
                    self._emit({"heartbeat": True})
            rested_at = time.monotonic() + REST_S
            if not is_busy:
                self._urgent.poll(GATHER_S)
            if (left := rested_at - time.monotonic()) > 0:
                time.sleep(left)

    def _gather(self, summarise: bool) -> bool:
        """Report what is waiting, and say whether a sandbox is sending too much for the next look to wait."""
        ready = [self._sources[fd] for fd, _ in self._all.poll(0) if fd in self._sources]
        # Sources that know which process did a thing go first, since a second report of one act is left out.
        for source in sorted(ready, key=lambda source: isinstance(source, Changes) * 2 + isinstance(source, Reads)):
            try:
                source.drain()
            except (EOFError, ConnectionResetError):
                self._forget(source)
                if isinstance(source, Sink):
                    self._hung_up[source.service] = time.monotonic()
            except Exception as error:  # one sensor's fault must not silence the others
                self._forget(source)
                self._report.add("sensor.lost", _NAMES[type(source)], None, reason=repr(error))
            self._send()
        if summarise and self._changes:
            self._changes.summarise()
        self._send()
        return any(isinstance(source, Sink) and source.is_busy for source in ready)

    def _forget(self, source: Source) -> None:
        del self._sources[source.fileno()]
        self._all.unregister(source)
        source.close()
        if source is self._kernel:
            self._kernel = None
        elif source is self._reads:
            self._reads = None
        elif source is self._changes:
            self._changes = None

    def _check_hung_up(self) -> None:
        for service, since in list(self._hung_up.items()):
            if time.monotonic() - since > _LAST_BREATH_S:
                del self._hung_up[service]
                if service in self._sandboxes and _is_alive(self._sandboxes[service]):
                    self._report.add("sensor.lost", "trace", service, reason="the sandbox runs on, but has hung up")

    def _send(self) -> None:
        events = self._report.take()
        for start in range(0, len(events), MAX_EVENTS_IN_NOTE):
            self._send_batch(events[start : start + MAX_EVENTS_IN_NOTE])

    def _send_batch(self, events: list[dict[str, Any]]) -> None:
        try:
            self._emit({"events": events})
        except LongNoteError:
            if half := len(events) // 2:
                self._send_batch(events[:half])
                self._send_batch(events[half:])
            else:
                self._report.dropped(events[0]["sensor"], events[0].get("service"), "an event was too long to send")


def _is_alive(process: int) -> bool:
    poll = select.poll()
    poll.register(process, select.POLLIN)
    return not poll.poll(0)
