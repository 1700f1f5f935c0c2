"""Runs commands in this process, and changes the files that they read."""

import contextlib
import io
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from inspect_ai.log import read_eval_log, write_eval_log

from stockade.cli._main import main
from stockade.programme.gates.records import keep_receipt, open_record

PLAN = Path("newer.yaml")


def stockade(*words):
    out = io.StringIO()
    with contextlib.redirect_stdout(out), mock.patch.object(sys, "argv", ["stockade", *map(str, words)]):  # noqa: SIM117
        with pytest.raises(SystemExit) as exited:
            main()
    return exited.value.code, out.getvalue()


def gate(phase, *words, plan=PLAN):
    """The state of one phase, and all that was said of it."""
    status, printed = stockade("gate", plan, "--phase", phase, "--json", *words)
    (entry,) = json.loads(printed)["gates"]
    assert status == {"pass": 0, "fail": 1, "edited": 1}.get(entry["state"], 3)
    return entry["state"], " ".join([entry["detail"], *(check["observed"] for check in entry["checks"] or ())])


def expect(found, state, said=""):
    assert found[0] == state and said in found[1], found


def change(changes, plan=PLAN):
    """`changes` maps dotted keys to values."""
    data = yaml.safe_load(plan.read_text())
    for dotted, value in changes.items():
        *sections, key = dotted.split(".")
        place = data
        for section in sections:
            place = place.setdefault(section, {})
        place[key] = value
    plan.write_text(yaml.safe_dump(data))


def log_of(task):
    """The newer model's."""
    return max(Path("logs").glob(f"*_{task}_*.eval"))


@contextlib.contextmanager
def rewriting(path):
    log = read_eval_log(path)
    yield log
    write_eval_log(log, path)


def receipt_of(kind):
    (path,) = Path("logs").rglob(f"{kind}-*.sealed.json")
    return path


@contextlib.contextmanager
def resealing(kind):
    """Stands in for a run of assurance or the drill that saw something else."""
    path = receipt_of(kind)
    receipt = open_record(path, None).record
    yield receipt.result
    path.unlink()
    keep_receipt(receipt, path.parent)
