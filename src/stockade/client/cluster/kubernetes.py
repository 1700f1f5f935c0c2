"""Kubernetes' API, through one `kubectl proxy`, so that the user's own configuration and logins apply."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from stockade.client.remote import lease_seconds
from stockade.errors import HostError
from stockade.spec.hosts import ClusterAddress

ROLE_LABEL = "stockade/role"
CHART_FIX = "See that Stockade's chart is installed for this namespace, and names you among its `users` or `operators`."
# The proxy acts as the user, so only they can reach its folder, and it ends when this process does, however that ends.
_PROXY = """
kubectl --context="$1" proxy --unix-socket="$0/api" 2>"$0/errors" &
exec >/dev/null 2>&1
read -r _; kill $!; rm -r "$0"
"""
_SHORTEST_PATIENCE_S = 20


class Object(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True)


class Metadata(Object):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None


class Condition(Object):
    type: str
    status: str
    message: str = ""


class Status(Object):
    """A pod's is written by its node, so it decides nothing about any other."""

    phase: str = ""
    message: str = ""
    conditions: list[Condition] = Field(default_factory=list)

    def condition(self, name: str, status: str) -> Condition | None:
        return next((each for each in self.conditions if (each.type, each.status) == (name, status)), None)


class _PodSpec(Object):
    node_name: str | None = None


class Pod(Object):
    metadata: Metadata = Metadata()
    spec: _PodSpec = _PodSpec()
    status: Status = Status()


class Pods(Object):
    metadata: Metadata
    items: list[Pod]


class Change(Object):
    type: str
    object: Pod


class _Refusal(Object):
    message: str


Answer = TypeVar("Answer", bound=Object)


class ApiError(HostError):
    def __init__(self, message: str, fix: str, status: int) -> None:
        super().__init__(message, fix)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status in (409, 429) or self.status >= 500


class Api:
    """It belongs to no event loop. `call_now` waits, and any thread may use it."""

    def __init__(self, context: str) -> None:
        self._context, self._starting = context, threading.Lock()
        self._client: httpx.Client | None = None

    async def call(self, method: str, path: str, answer: type[Answer], body: Any = None, **query: str) -> Answer:
        return await anyio.to_thread.run_sync(
            lambda: self.call_now(method, path, answer, body, **query), abandon_on_cancel=method == "GET"
        )

    def call_now(self, method: str, path: str, answer: type[Answer], body: Any = None, **query: str) -> Answer:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            response = self._started().request(
                method, path, json=body, params=query, headers={"Content-Type": kind}, timeout=_patience_s()
            )
            if response.is_success:
                return answer.model_validate_json(response.content)
        except (httpx.HTTPError, ValidationError) as error:
            raise self._error(503, "it gave no answer." if isinstance(error, httpx.HTTPError) else str(error)) from None
        said = response.text.strip() or self._last_error()
        with contextlib.suppress(ValidationError):
            said = _Refusal.model_validate_json(response.content).message
        raise self._error(response.status_code, said)

    async def changes(self, path: str, since: str, **query: str) -> AsyncGenerator[Change, None]:
        """To pods. It ends after a while, or early without a word, so the caller lists them again."""
        query |= {"watch": "1", "resourceVersion": since, "timeoutSeconds": str(round(_patience_s()))}
        transport = httpx.AsyncHTTPTransport(uds=str(self._folder / "api"), verify=False)
        with contextlib.suppress(httpx.HTTPError, ValidationError):
            async with (
                httpx.AsyncClient(transport=transport, timeout=_patience_s() + 5) as client,
                client.stream("GET", f"http://localhost{path}", params=query) as response,
            ):
                async for line in response.aiter_lines():
                    yield Change.model_validate_json(line)

    def _started(self) -> httpx.Client:
        with self._starting:
            if self._client:
                return self._client
            if not shutil.which("kubectl"):
                raise HostError("A cluster is reached with `kubectl`.", "Install it, or put it on PATH.")
            self._folder, pipe = Path(tempfile.mkdtemp(prefix="stockade-")), subprocess.PIPE
            argv = ["sh", "-c", _PROXY, str(self._folder), self._context]
            proxy = subprocess.Popen(argv, stdin=pipe, stdout=pipe, start_new_session=True)
            assert proxy.stdin and proxy.stdout
            with proxy.stdout:
                if not proxy.stdout.readline():
                    error = self._error(400, self._last_error())
                    proxy.communicate()
                    raise error
            os.dup(proxy.stdin.fileno())  # which only this process's end will close
            proxy.stdin.close()
            proxy.returncode = 0  # this keeps Popen from warning that it still runs
            transport = httpx.HTTPTransport(uds=str(self._folder / "api"), verify=False)
            self._client = httpx.Client(transport=transport, base_url="http://localhost")
            return self._client

    def _last_error(self) -> str:
        return (self._folder / "errors").read_text(errors="replace").strip().rpartition("\n")[2]

    def _error(self, status: int, said: str) -> ApiError:
        fix = CHART_FIX if status in (403, 404) else f"See that `kubectl --context={self._context} version` works."
        if status == 403 and '-wardens"' in said:
            fix = "Ask one of the chart's `operators` to do this."
        return ApiError(f"Kubernetes ({self._context}): {said[:1000]}", fix, status)


_apis: dict[tuple[str, str | None], Api] = {}


def api_of(cluster: ClusterAddress) -> Api:
    return _apis.setdefault((cluster.context, os.environ.get("KUBECONFIG")), Api(cluster.context))


def selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in labels.items())


def _patience_s() -> float:
    return max(_SHORTEST_PATIENCE_S, lease_seconds())
