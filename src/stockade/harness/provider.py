"""Inspect's sandbox provider: `--sandbox stockade`."""

import contextlib
import shlex
import sys
from collections.abc import AsyncIterator
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
)
from pydantic import BaseModel

from stockade.api.cell import Cell
from stockade.client.cleanup import clean_up
from stockade.errors import (
    CellDiedError,
    CellFaultError,
    CellStoppedError,
    CommandTimeoutError,
    HostError,
    InputError,
    OutputLimitError,
    StockadeError,
)
from stockade.harness import adapter, evaluation, task_config
from stockade.harness.guard import GoneWhileScoringError, SampleGuard
from stockade.spec.cell.cell import GUEST
from stockade.spec.text import printable

DEFAULT_SERVICE_KEY = "stockade_default_service"  # in a sample's metadata, for a task whose machine is the guest
GUEST_FIX = f"For {GUEST}, the policy needs `isolation: vm` and `microvm.permit: [guest_root]`."


class InlineCell(BaseModel, frozen=True):
    """Not Inspect's ComposeConfig, which `--sandbox docker` would carry over, opening its door on the host."""

    services: dict[str, dict[str, Any]]

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class StockadeSandbox(SandboxEnvironment):
    """One service of a sample's cell."""

    def __init__(self, cell: Cell, service: str, guard: SampleGuard) -> None:
        super().__init__()
        self.cell, self.service, self._guard = cell, service, guard

    @classmethod
    def config_files(cls) -> list[str]:
        return task_config.files_to_look_for()

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        """Inspect asks this, as it reads a log, of whatever is not a ComposeConfig."""
        return InlineCell.model_validate(config)

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init_environment(
        cls, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, str]:
        await evaluation.admit_task(config)
        return {}

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        await evaluation.begin_task(config)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        await evaluation.end_task(cleanup)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if active := adapter.active_sample():
            task_config.refuse_if_dropped(active.sample)
        guard = SampleGuard()
        cell = await evaluation.open_cell(task_name, config, metadata, guard)
        names = [*cell.services, *([GUEST] if cell.facts.get("guest_root") else [])]
        default = metadata.get(DEFAULT_SERVICE_KEY, names[0])
        if default not in names:
            await evaluation.close_cell(cell, guard)
            raise InputError(f"The sample runs in the service {default}, which its cell lacks.", GUEST_FIX)
        return {name: cls(cell, name, guard) for name in [default, *names]}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in list(environments.values())[:1]:
            own = environment.as_type(cls)
            await evaluation.close_cell(own.cell, own._guard)
            if not interrupted:
                own._guard.raise_unreported_fault()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        try:
            print(await clean_up(id))
        except StockadeError as error:
            print(f"stockade: {printable(str(error), lines=True)}", file=sys.stderr)
            raise SystemExit(2) from None

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = ["stockade", "shell", self.cell.id, "--service", self.service, *(["--user", user] if user else [])]
        return SandboxConnection(type="stockade", command=shlex.join(words), container=f"{self.cell.id}/{self.service}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """`timeout_retry` is ignored: a command that timed out may have had its effect, so it is never run again."""
        try:
            async with self._in_inspects_terms(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR):
                result = await self.cell.exec(
                    cmd,
                    input=input.encode() if isinstance(input, str) else input,
                    cwd=cwd,
                    env=env,
                    user=user,
                    timeout=timeout or None,
                    service=self.service,
                    output_limit=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
                )
        except GoneWhileScoringError as error:
            return ExecResult(False, 137, "", str(error))
        return ExecResult(result.returncode == 0, result.returncode, _text(result.stdout), _text(result.stderr))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        with contextlib.suppress(GoneWhileScoringError):
            async with self._in_inspects_terms():
                await self.cell.write_file(file, data, user=user, service=self.service)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        async with self._in_inspects_terms(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR):
            limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
            data = await self.cell.read_file(file, user=user, service=self.service, limit=limit)
        return data.decode() if text else data

    @contextlib.asynccontextmanager
    async def _in_inspects_terms(self, limit: str = "") -> AsyncIterator[None]:
        self._guard.raise_any_fault()
        try:
            yield
        except CommandTimeoutError as error:
            raise SandboxTimeoutError(error.message, _text(error.output) or None, reason="command") from None
        except OutputLimitError as error:
            raise OutputLimitExceededError(limit, _text(error.output) or None) from None
        except CellStoppedError as error:
            await self._guard.stopped(error)
            raise
        except (CellDiedError, HostError) as error:
            if isinstance(error, CellFaultError):
                await self.cell._ended()
            elif isinstance(error, HostError):
                self._guard.fail(error.message.rstrip("."))
            if self._guard.is_stopped:
                await self._guard.stopped(error)
            self._guard.unavailable(error)
            # The model reads this, and the fix is the operator's business.
            raise SandboxUnavailableError(error.message) from None


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
