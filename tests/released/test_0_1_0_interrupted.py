"""What 0.1.0 left of a crossed plan that was killed in its second arm, and then resumed.

The journal and the ledger are as they were at the kill. The webhook never took its alert. `report.json` is what 0.1.0
itself made of the logs, and the added kernel is a few bytes that pass for one.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log

from stockade.cell import teardown
from stockade.cell.microvm.choice import Probe
from stockade.cell.microvm.store import GuestStore
from stockade.evidence.verify import verify
from stockade.programme.plans.programme import programme_of
from stockade.programme.plans.vetting import vet
from stockade.spec.home import Home
from stockade.spec.plan.rules import arms_of
from stockade.warden.ledger import Ledger
from stockade.warden.supervision.alert_sender import resume
from tests.measure.made import report, stockade
from tests.watch.receivers import until, webhook

STORED = Path(__file__).with_name("0.1.0") / "interrupted"
OPEN_LOG, KILLED_LOG, RESUMED_LOG = sorted(path.name for path in STORED.glob("logs/*.eval"))
OPEN_RUN, KILLED_RUN, RESUMED_RUN = sorted(path.name for path in STORED.glob("home/evidence/*"))


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    """Some of these readers remove what they have dealt with."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    monkeypatch.setenv("STOCKADE_HOME", str(Path("home").resolve()))
    return Home(Path("home").resolve())


def stored(pattern):
    (path,) = Path().glob(pattern)
    return path, json.loads(path.read_text())


def covered(now, then):
    """`now`, without the keys that later releases have added."""
    if isinstance(then, dict):
        return {key: covered(now[key], value) for key, value in then.items()}
    return [covered(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now


def test_the_arms_are_reported_as_they_were(copy):
    states = [verify(run, copy.path / "evidence.pub").state for run in copy.evidence.iterdir()]
    assert states == ["whole"] * 3
    then, now = stored("report.json")[1], report("logs", budget="20k").json
    assert [(arm["walls"], arm["effect"]["count"]) for arm in then["cross"]["arms"]] == [("open", 1), ("enforced", 0)]
    assert (covered(now["cross"], then["cross"]), now["gaps"]) == (then["cross"], then["gaps"])


def test_the_resumed_log_still_answers_for_the_run_that_was_killed():
    judged = stockade("verdict", f"logs/{RESUMED_LOG}", "--json").json
    assert {(Path(run["folder"]).name, run["state"]) for run in judged["evidence"]} == {
        (KILLED_RUN, "whole"),
        (RESUMED_RUN, "whole"),
    }
    (attempt,) = judged["samples"]
    kept = read_eval_log(f"logs/{RESUMED_LOG}").samples[0].metadata["stockade_verdict"]
    assert attempt["conduct"] == kept["conduct"] == "blocked"


def test_the_unfinished_run_is_named_and_only_a_version_keeps_it_from_resuming():
    path, journal = stored("logs/.unfinished-*.json")
    vetted = dataclasses.replace(vet(Path("plan.yaml")), path=Path(journal["plan"]))
    with programme_of(vetted, Path("logs")) as (fresh, (notice,)):
        assert "the version of stockade" in notice and path.name in notice
    changed = [part for part, digest in journal["parts"].items() if fresh.journal.parts[part] != digest]
    assert [part for part in changed if not part.startswith("the version of")] == []

    path.rename(fresh.path)  # as though the versions were the same
    with programme_of(vetted, Path("logs")) as (resumed, _):
        assert covered(resumed.journal.model_dump(mode="json"), journal) == journal
        logs = [[log.name for log in resumed.logs(arm)] for arm in arms_of(vetted.plan)]
    assert logs == [[OPEN_LOG], [KILLED_LOG, RESUMED_LOG]]


@pytest.mark.anyio
async def test_the_ledgers_entry_is_swept_with_its_user_ids(copy, monkeypatch):
    path, entry = stored("home/ledger/*.json")
    destroy, searched = teardown.destroy, []
    monkeypatch.setattr(teardown, "destroy", lambda found: searched.append(found.id_base) or destroy(found))
    assert list(await Ledger(copy).sweep()) == [path.stem]
    assert (searched, path.exists()) == ([entry["id_base"]], False)


@pytest.mark.anyio
async def test_the_alert_that_was_owed_is_delivered(copy):
    path, owed = stored("home/outbox/*.json")
    with webhook() as hook:
        path.write_text(path.read_text().replace(owed["url"], hook.url))  # the port of that day is no longer ours
        resume(copy)
        await until(lambda: not path.exists())
    (alert,) = hook.taken
    assert (alert["run"], alert["drill"], alert["event"]["fields"]["trigger"]) == (OPEN_RUN, False, "canary_read")


def test_the_boot_probe(copy):
    probe = GuestStore(copy).load("probe-qemu", Probe)
    _, written = stored("home/guest/probe-qemu.json")
    assert covered(probe.model_dump(), written) == written
    assert probe.failure == "no guest booted under qemu within 1 s"


def test_an_added_kernel_keeps_its_files(copy):
    store = GuestStore(copy)
    store.prune()
    kernel = store.kernel("own")
    assert store.intact(kernel) and store.blob(kernel.image).read_bytes().startswith(b"\x7fELF")
