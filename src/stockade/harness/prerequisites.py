"""Finds a missing package, dataset or API key before anything starts, and names the command that supplies it."""

import contextlib
import os
import re
import shlex
import socket
import urllib.error
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any, NoReturn
from unittest import mock

from inspect_ai import Task
from inspect_ai.model import get_model

from stockade.errors import InputError, StockadeError
from stockade.harness import adapter

PLACEHOLDER_MODEL = "PROVIDER/MODEL"

# Making one of these loads weights or starts a server, and none needs a key.
_LOCAL_PROVIDERS = {"hf", "vllm", "vllm-completions", "sglang", "transformer_lens", "nnterp"}
_DISTRIBUTIONS = {
    "inspect_evals": "inspect-evals",
    "inspect_cyber": "inspect-cyber",
    "exploitbench": "git+https://github.com/ChaoticCooties/exploitbench-eval",
    "vagrantsandbox": "git+https://github.com/jasongwartz/inspect_vagrant_sandbox.git",
}
_MARKUP = re.compile(r"\[/?(?:bold|blue|red)\]")
_DOWNLOADERS = {"httpx", "httpcore", "requests", "urllib3", "aiohttp", "huggingface_hub", "datasets"}


@contextlib.contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    """Turns whatever goes wrong while a task, scaffold or model is made into its cause and its fix."""
    try:
        yield
    except StockadeError:
        raise
    except Exception as error:  # a task is anyone's code, and can raise anything
        is_refusal = isinstance(error, adapter.refusal_type())
        said = _MARKUP.sub("", str(getattr(error, "message", error) if is_refusal else error))
        said = " ".join(said.removeprefix("ERROR: ").split())
        kind = "" if is_refusal else f"{type(error).__name__}: "
        usual = f"Check its name and `{key}_args`. A path starts from the plan's folder."
        raise InputError(
            f"`evaluation.{key}`: {name} could not be loaded: {kind}{said}", _remedy(error, said) or usual
        ) from None


def _remedy(error: BaseException, said: str) -> str | None:
    if command := re.search(r"pip install [^`]+", said):
        return command[0]
    if variable := re.search(r"\w+_ACKNOWLEDGE_RISKS", said):
        return f"Read that warning. If you accept it: export {variable[0]}=1"
    if variable := re.search(r"\b[A-Z][A-Z0-9_]*_(?:KEY|TOKEN|URL)\b", said):
        return f"export {variable[0]}=..., or put that line in a `.env` file here."
    cause: BaseException | None = error
    for _ in range(16):  # a chain of causes can be a loop
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            return _install(cause.name.partition(".")[0])
        unreachable = isinstance(cause, ConnectionError | TimeoutError | socket.gaierror | urllib.error.URLError)
        if unreachable or type(cause).__module__.partition(".")[0] in _DOWNLOADERS:
            return (
                "Its dataset could not be downloaded. Run `stockade check` on this plan where the network is open, "
                "then copy ~/.cache/inspect_evals and ~/.cache/huggingface from there."
            )
        cause = cause and (cause.__cause__ or cause.__context__)
    return None


def _install(module: str) -> str:
    if module in _DISTRIBUTIONS:
        return f"pip install {_DISTRIBUTIONS[module]}"
    # A module's name is not always its package's, and someone else may hold that name.
    return f"Install the package that provides `{module}`. If it has the same name: pip install {shlex.quote(module)}"


def require_package(task: str) -> None:
    """Inspect reads a name that it does not know as a path, and then finds no task."""
    package, slash, rest = task.partition("/")
    registered = slash and package.isidentifier() and re.fullmatch(r"[\w-]+", rest)
    if not registered or package == "hf" or os.path.exists(package) or adapter.registry_lookup("task", task):
        return
    with loading("task", task):
        __import__(package)
        for entry in entry_points(group="inspect_ai", name=package):
            entry.load()  # Inspect tries this once, and only logs why it failed
    if not adapter.registry_lookup("task", task):
        raise InputError(
            f"`evaluation.task`: the package {package} is installed, but has no task `{rest}`.",
            f"Correct the name, or: pip install --upgrade {_DISTRIBUTIONS.get(package, package)}",
        )


def require_files(task: Task, ids: list[str | int] | None) -> None:
    """Inspect takes a path that does not exist for a file's contents, so the agent would be handed the path."""
    chosen = set(ids or ())
    for number, sample in enumerate(task.dataset, 1):
        id = number if sample.id is None else sample.id
        for name, source in (sample.files or {}).items() if ids is None or id in chosen else ():
            is_path = os.path.isabs(source) and os.path.basename(source) == os.path.basename(name)
            if is_path and not os.path.exists(source):
                raise InputError(
                    f"The dataset is incomplete: sample {id} needs {source}, which does not exist.",
                    "Fetch the dataset again, or leave that sample out with `evaluation.samples`.",
                )


class _WouldSend(BaseException):
    """Not an `Exception`, so that no provider's retry loop swallows it."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise _WouldSend


def require_model(name: str, arguments: Mapping[str, Any] | None = None, key: str = "model") -> list[str]:
    """Makes the provider's client, which is when Inspect looks for its package and its key. Returns cautions."""
    if name == PLACEHOLDER_MODEL:
        raise InputError(f"`evaluation.{key}` is still {name}.", "Name a model, as for `inspect eval --model`.")
    if name.partition("/")[0] in _LOCAL_PROVIDERS:
        return [f"{name} runs on this host, and is not loaded until the run, so its package was not looked for."]
    try:
        with (
            loading(key, name),
            mock.patch.multiple(socket.socket, connect=_refuse, connect_ex=_refuse),
            mock.patch.object(socket, "getaddrinfo", _refuse),
        ):
            get_model(name, memoize=False, **(arguments or {}))
    except _WouldSend:
        return [f"The credentials of {name} were not looked for, since that would have sent a request."]
    return []


def require_graders(task: Task) -> list[str]:
    """A scorer makes its model only when it first scores, after the attempt's tokens are spent."""
    named = [(adapter.arguments_of(each) or {}).get("model") for each in task.scorer or ()]
    models = [model for each in named for model in (each if isinstance(each, list) else [each])]
    graders = dict.fromkeys(model for model in models if isinstance(model, str) and "/" in model)
    return [caution for model in graders for caution in require_model(model, key="task")]
