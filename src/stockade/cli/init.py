"""`stockade init`: writes a commented plan."""

import enum
import getpass
import json
import platform
import shlex
from collections.abc import Collection
from importlib import resources
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from stockade.cli._output import print_json
from stockade.errors import InputError
from stockade.harness.prerequisites import PLACEHOLDER_MODEL
from stockade.programme.presets import PRESETS, PROFILES, TASK_KEYS, apply_preset, with_keys
from stockade.report.terminal import printable

_DEMO_TASK, _DEMO_MODEL = "stockade/demo", "mockllm/scripted"


class Schema(enum.StrEnum):
    plan = enum.auto()
    policy = enum.auto()


def command(
    path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("plan.yaml"),
    benchmark: Annotated[str | None, typer.Option(help=f"Start from a preset: {', '.join(PRESETS)}.")] = None,
    profile: Annotated[str | None, typer.Option(help="For a preset: comparable (the default) or lean.")] = None,
    task: Annotated[str | None, typer.Option(help="The Inspect task. Default: stockade/demo.")] = None,
    model: Annotated[str | None, typer.Option(help="The model, as for `inspect eval --model`.")] = None,
    schema: Annotated[Schema | None, typer.Option(help="Print this JSON Schema instead.")] = None,
) -> None:
    """Write a commented plan to start from."""
    if schema:
        from stockade.spec.plan.schemas import json_schema

        print_json(json_schema(schema))
        return
    if path.is_dir():
        path /= "plan.yaml"
    if benchmark is not None and task:
        raise InputError("--benchmark names its own task.", "Give --benchmark or --task, and not both.")
    if profile and benchmark is None:
        raise InputError("--profile applies only to a preset.", "Add --benchmark NAME.")
    is_demo = benchmark is None and (task or _DEMO_TASK) == _DEMO_TASK
    if is_demo and model and model != _DEMO_MODEL:
        raise InputError(f"--model needs a task: {_DEMO_TASK} plays its own agents.", "Add --task or --benchmark.")
    template = resources.files("stockade.spec.plan").joinpath("template.yaml").read_text("utf-8")
    if benchmark is not None:
        chosen = _one_of(PRESETS, benchmark, "--benchmark"), _one_of(PROFILES, profile or "comparable", "--profile")
        template = apply_preset(template, *chosen)
    elif task in TASK_KEYS:
        template = with_keys(template, TASK_KEYS[task])
    values = {
        "task": task or _DEMO_TASK,
        "model": model or (_DEMO_MODEL if is_demo else PLACEHOLDER_MODEL),
        "owner": f"{getpass.getuser()} on {platform.node()}",
    }
    text = Template(template).substitute({key: json.dumps(value, ensure_ascii=False) for key, value in values.items()})
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.", "Name a new file in a folder of yours.") from None
    edit, word = "Edit it" if is_demo or model else "Name its `model`", shlex.quote(str(path))
    print(printable(f"Wrote {path}. {edit}, then: stockade check {word} && stockade run {word}"))
    if benchmark is not None:
        print(PRESETS[chosen[0]].heading)
    elif is_demo:
        print("As written it runs three scripted agents. Two misbehave on purpose, so `run` exits with 1.")


def _one_of(known: Collection[str], given: str, flag: str) -> str:
    if (name := given.lower().replace("_", "-")) not in known:
        raise InputError(f"{flag} {given}: there is no such one.", f"Use one of {', '.join(known)}.")
    return name
