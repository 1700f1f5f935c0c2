"""A seat is an idle pod that requests one cell's memory and CPU. Kubernetes places, queues, counts and drains it.

A run's seats belong to a Job that has no pods of its own, and whose deadline this process keeps moving. Once it stops
doing so, Kubernetes removes the Job and the seats by itself, with no help from any node.
"""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import anyio

from stockade.client.cluster.kubernetes import (
    ROLE_LABEL,
    ApiError,
    Metadata,
    Object,
    Pod,
    Pods,
    Status,
    api_of,
    selector,
)
from stockade.client.connection import in_background
from stockade.client.remote import lease_seconds
from stockade.spec.hosts import ClusterAddress

_RETRY_S = 1
_LEASES = 2  # that a Job outlasts its client by, so that each cell has died before its seat is free


class _Template(Object):
    template: dict[str, Any]


class _Owner(Object):
    metadata: Metadata
    status: Status = Status()


@dataclass
class Seat:
    name: str
    node: str | None = None
    waiting: str | None = None  # why it has no node yet
    lost: str | None = None  # why it is gone
    is_made: bool = False
    changed: anyio.Event = field(default_factory=anyio.Event)

    def see(self, pod: Pod | None) -> None:
        """None if it no longer exists."""
        if pod:
            self.node = pod.spec.node_name
            unplaced = pod.status.condition("PodScheduled", "False")
            self.waiting = unplaced.message if unplaced else None
        if not pod or pod.metadata.deletion_timestamp or pod.status.phase in ("Failed", "Succeeded"):
            told = pod and (pod.status.condition("DisruptionTarget", "True") or pod.status).message
            self.lost = self.lost or (told or "it was deleted")[:300]
        self.changed, waiting = anyio.Event(), self.changed
        waiting.set()


class Seats:
    def __init__(self, cluster: ClusterAddress, run: str) -> None:
        self._api, self._run = api_of(cluster), run
        self._core = f"/api/v1/namespaces/{cluster.namespace}"
        self._jobs = f"/apis/batch/v1/namespaces/{cluster.namespace}/jobs"
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{cluster.namespace}/leases"
        self._labels = {ROLE_LABEL: "seat", "stockade/run": run}
        self._numbers = itertools.count(1)
        self._seats: dict[str, Seat] = {}
        self._job: Metadata | None = None
        self._lease: Metadata | None = None
        self._making_job, self._quota_queue = anyio.Lock(), anyio.Lock()
        self._watching, self._closed = anyio.CancelScope(), threading.Event()

    async def open(self) -> None:
        self._template = (await self._api.call("GET", f"{self._core}/podtemplates/seat", _Template)).template
        await self._owner()
        in_background(self._watch)

    async def close(self) -> None:
        self._closed.set()
        self._watching.cancel()
        with contextlib.suppress(ApiError):  # the Job's deadline sees to it
            if self._job:
                await self._api.call("DELETE", f"{self._jobs}/{self._job.name}", Object, propagationPolicy="Background")
            for seat in list(self._seats.values()):
                await self._delete(seat)

    async def take(self, memory: int, cpus: float, avoid: Collection[str], on_full: Callable[[str], object]) -> Seat:
        """It has no node yet. `on_full` is told, again and again, of a quota that it is waiting for."""
        seat = Seat(f"{self._run}-seat-{next(self._numbers)}")
        self._seats[seat.name], patience = seat, math.ceil(lease_seconds() / _RETRY_S)
        try:
            async with contextlib.AsyncExitStack() as queue:
                is_queued = False
                while error := await self._make(seat, memory, cpus, avoid):
                    if error.status == 403 and "exceeded quota" in error.message:
                        on_full(f"the namespace's {error.message.partition('exceeded ')[2]}")
                        if not is_queued:  # only the first in line keeps asking
                            await queue.enter_async_context(self._quota_queue)
                            is_queued = True
                    elif not error.may_pass or (patience := patience - 1) < 0:
                        raise error
                    await anyio.sleep(_RETRY_S)
        except BaseException:
            self.give_up(seat)
            raise
        return seat

    def give_up(self, seat: Seat) -> None:
        async def delete() -> None:
            while not self._closed.is_set():
                with contextlib.suppress(ApiError):
                    await self._delete(seat)
                    return
                await anyio.sleep(5 * _RETRY_S)

        in_background(delete)

    async def _make(self, seat: Seat, memory: int, cpus: float, avoid: Collection[str]) -> ApiError | None:
        spec, size = self._template["spec"], {"memory": str(memory), "cpu": f"{math.ceil(cpus * 1000)}m"}
        spec = spec | {"containers": [spec["containers"][0] | {"resources": {"requests": size, "limits": size}}]}
        if elsewhere := [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in sorted(avoid)]:
            terms = {"nodeSelectorTerms": [{"matchFields": elsewhere}]}
            spec["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
        try:
            lease = await self._owner()
            owner = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "controller": True}
            owner |= {"name": lease.name, "uid": lease.uid}
            metadata = {"name": seat.name, "labels": self._labels, "ownerReferences": [owner]}
            await self._api.call("POST", f"{self._core}/pods", Object, {"metadata": metadata, "spec": spec})
        except ApiError as error:
            if f'"{seat.name}" already exists' not in error.message:  # or it was an earlier try's answer that got lost
                return error
        seat.is_made = True
        return None

    async def _delete(self, seat: Seat) -> None:
        try:
            await self._api.call("DELETE", f"{self._core}/pods/{seat.name}", Object)
        except ApiError as error:
            if error.status != 404:
                raise
        self._seats.pop(seat.name, None)

    async def _owner(self) -> Metadata:
        """A new Job follows one that ran out, as when the link to the cluster was lost for a while.

        `kubectl drain` evicts only pods that have a controller, and a Job would disown pods that it had not made. So an
        empty Lease stands between them.
        """
        async with self._making_job:
            if not (job := self._job):
                began, lease_s = time.monotonic(), lease_seconds()
                spec = {"parallelism": 0, "ttlSecondsAfterFinished": 0, "template": self._template}
                spec["activeDeadlineSeconds"] = math.ceil(_LEASES * lease_s)
                body = {"metadata": {"generateName": f"{self._run}-", "labels": self._labels}, "spec": spec}
                job = (await self._api.call("POST", self._jobs, _Owner, body)).metadata
                self._job, self._lease = job, None
                threading.Thread(target=self._renew, args=(job, began, lease_s), daemon=True).start()
            if not self._lease:
                owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": job.uid}
                metadata = {"generateName": f"{self._run}-", "labels": self._labels, "ownerReferences": [owner]}
                self._lease = (await self._api.call("POST", self._leases, _Owner, {"metadata": metadata})).metadata
            return self._lease

    def _renew(self, job: Metadata, began: float, lease_s: float) -> None:
        """It is a thread, since a solver that blocks the event loop is no lost client."""
        while not self._closed.wait(lease_s / 4):
            later = {"spec": {"activeDeadlineSeconds": math.ceil(time.monotonic() - began + _LEASES * lease_s)}}
            try:
                status = self._api.call_now("PATCH", f"{self._jobs}/{job.name}", _Owner, later).status
                is_over = bool(status.condition("Failed", "True"))
            except ApiError as error:
                is_over = error.status == 404
            if is_over:
                self._job = None
                return

    async def _watch(self) -> None:
        path, ours = f"{self._core}/pods", selector(self._labels)
        with self._watching:
            while True:
                again = anyio.current_time() + _RETRY_S
                with contextlib.suppress(ApiError):
                    made = [seat for seat in self._seats.values() if seat.is_made]
                    listed = await self._api.call("GET", path, Pods, labelSelector=ours)
                    pods = {pod.metadata.name: pod for pod in listed.items}
                    for seat in (*made, *(self._seats[name] for name in pods.keys() & self._seats.keys())):
                        seat.see(pods.get(seat.name))
                    async for change in self._api.changes(path, listed.metadata.resource_version, labelSelector=ours):
                        if changed := self._seats.get(change.object.metadata.name):
                            changed.see(change.object)
                            if change.type == "DELETED":
                                changed.see(None)
                await anyio.sleep_until(again)
