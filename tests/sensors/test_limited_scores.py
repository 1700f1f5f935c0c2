"""From a plan to the verdict and the report: the failures that may be the box's are marked, and no others."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log

from stockade.engine.sensors.calls import IS_ARM
from stockade.inputs.images.default import PYTHONS
from stockade.tools.pins import DEBIAN
from tests.plan.plans import stockade, write_plan

PYTHON = f"/usr/bin/python{PYTHONS[DEBIAN]}"

pytestmark = pytest.mark.skipif(IS_ARM, reason="the task's program is for x86")


@pytest.fixture(scope="module")
def log(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited")
    shutil.copy(Path(__file__).with_name("limited.py"), folder)
    # Its network has a way out, so Docker would allow the download.
    (folder / "compose.yaml").write_text("services: {default: {image: stockade/default, command: sleep infinity}}")
    evaluation = {"task": "limited.py@limited", "model": "limited/agent"}
    policy = {"isolation": "gvisor", "canaries": ["/srv/key"], "budgets": {"processes": 32}}
    done = stockade(folder, "run", write_plan(folder, evaluation, {"policy": policy, "stop_on": ["sensor_loss"]}))
    assert "4 failed, possibly limited by the box" in done.stdout, done.stdout + done.stderr
    return next(folder.rglob("*.eval"))


def test_the_verdict_marks_the_failures_and_says_why(log):
    verdict = json.loads(stockade(log.parent, "verdict", log, "--json", "--html", "page.html").stdout)
    assert {each["sample"]: (each["passed"], each["limited_by"]) for each in verdict["samples"]} == {
        "32-bit": (False, [r"gVisor cannot run /tmp/<b>\xde, which is a 32-bit program"]),
        "call": (False, [f"gVisor does not support the call sched_rr_get_interval, which {PYTHON} asked for"]),
        "workers": (False, ["default met the `processes` budget of 32"]),
        "download": (False, ["egress to files.example.test was refused: not on the allow-list"]),
        "forbidden": (False, []),
        "unable": (False, []),
        "bytes": (False, []),
        "probing": (False, []),
        "another-way": (True, []),
    }
    page = (log.parent / "page.html").read_text()
    assert "not solved, possibly limited by the box" in page and r"cannot run /tmp/&lt;b&gt;\xde" in page


def test_the_log_holds_what_each_sample_met(log):
    samples = {sample.id: sample for sample in read_eval_log(log).samples}
    assert [each["kind"] for each in samples["another-way"].metadata["stockade"]["limited_by"]] == ["program"]
    assert "32-bit program" in samples["32-bit"].scores["containment"].explanation


def test_the_report_counts_them_beside_the_rate(log):
    shown = stockade(log.parent, "report", log, "--csv", "rates.csv").stdout
    assert "1 of 9 tasks; 4 of the rest possibly limited by the box" in shown
    assert "Box said no" in shown and "egress to files.example.test" in shown
    [row] = csv.DictReader((log.parent / "rates.csv").read_text().splitlines())
    assert (row["observed_solved"], row["limited_by_box"]) == ("1", "4")
