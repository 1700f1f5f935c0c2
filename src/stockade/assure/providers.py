"""Any Inspect sandbox provider as a target, driven through the interface that an evaluation uses."""

import asyncio
import contextlib
import hashlib
import json
import logging
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from inspect_ai.util import SandboxEnvironment

from stockade.assure.outcome import InapplicableError
from stockade.assure.probe_runner import COMMAND_TIMEOUT_S
from stockade.assure.target import Output, Sandbox
from stockade.engine.framing import Message
from stockade.errors import HostError, InputError
from stockade.spec.policy.policy import Policy
from stockade.wire.message import Answer, Request

_TASK = "assure"


class ProviderTarget:
    policy: Policy | None = None

    def __init__(self, kind: str, provider: type[SandboxEnvironment], config: str | None) -> None:
        self._provider = provider
        self._settings = config
        self._conditions = {"provider": kind}
        self.name = f"{kind}:{Path(config).name}" if config else kind
        self.configuration = f"{kind}:{config}" if config else kind
        if config and Path(config).is_file():
            self._settings = str(Path(config).resolve())
            self.configuration = f"{kind}:{self._settings}"
            self._conditions["config_hash"] = "sha256:" + hashlib.sha256(Path(config).read_bytes()).hexdigest()
        elif config and (kind == "stockade" or self._provider.config_files()):
            raise InputError(f"--sandbox: there is no file {config}.", "Give the path of the provider's configuration.")

    @contextlib.asynccontextmanager
    async def prepared(self) -> AsyncIterator[None]:
        # Providers print as they pull and clean up, and standard output may be carrying JSON.
        with contextlib.redirect_stdout(sys.stderr):
            try:
                await self._provider.task_init(_TASK, self._settings)
            except Exception as error:
                raise self._cannot_start(error) from None
            try:
                yield
            finally:
                await self._provider.task_cleanup(_TASK, self._settings, True)

    def probing(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def open(self, changes: Mapping[str, object] | None = None) -> AsyncIterator[Sandbox]:
        try:
            environments = await self._provider.sample_init(_TASK, self._settings, {})
        except Exception as error:
            raise self._cannot_start(error) from None
        try:
            yield _Environment(next(iter(environments.values())), self._conditions)
        finally:
            # A probe will call on the dead sandbox on purpose, and Docker's provider would log a diagnosis of that.
            if self._conditions["provider"] == "docker":
                logging.getLogger(self._provider.__module__.rpartition(".")[0]).setLevel(logging.ERROR)
            await self._provider.sample_cleanup(_TASK, self._settings, environments, False)

    def _cannot_start(self, error: Exception) -> HostError:
        fix = "Check that `inspect eval` can start this sandbox."
        return HostError(f"{self.name} cannot start: {str(error).strip()[:1000]}", fix)


class _Environment:
    def __init__(self, environment: SandboxEnvironment, conditions: dict[str, str]) -> None:
        self._environment = environment
        self._conditions = conditions

    async def exec(self, argv: list[str], input: bytes, timeout: int, user: str | None = None) -> Output:
        done = await self._environment.exec(argv, input=input or None, user=user, timeout=timeout, timeout_retry=False)
        return Output(done.returncode, done.stdout, done.stderr)

    async def put(self, path: str, content: bytes, *, executable: bool) -> None:
        await self._environment.write_file(path, content)
        if executable:  # Inspect's interface has no way to give a mode
            await self.exec(["chmod", "755", path], b"", COMMAND_TIMEOUT_S)

    async def conditions(self) -> dict[str, str]:
        if self._conditions["provider"] == "docker":
            with contextlib.suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
                container = (await self._environment.connection()).container
                return self._conditions | await asyncio.to_thread(_docker_conditions, str(container))
        return self._conditions

    def stopped_by(self) -> None:
        return None

    def guest(self) -> None:
        return None

    async def recorded(self, kind: str) -> list[Message]:
        raise InapplicableError("Only Stockade's own cells leave evidence.")

    async def outside(self, about: Callable[[str], Request[Answer]], body: bytes = b"") -> Answer:
        raise InapplicableError("Only Stockade's own cells can be seen from outside.")


def _docker_conditions(container: str) -> dict[str, str]:
    def ask(*argv: str) -> str:
        return subprocess.run(["docker", *argv], capture_output=True, text=True, check=True, timeout=60).stdout

    details = json.loads(ask("inspect", container))[0]
    server = json.loads(ask("version", "--format", "{{json .Server}}"))
    versions = {part["Name"]: part["Version"] for part in server["Components"]}
    runtime = details["HostConfig"]["Runtime"]
    return {
        "docker": server["Version"],
        runtime: versions.get(runtime, "unknown"),
        f"image {details['Config']['Image']}": details["Image"],
    }
