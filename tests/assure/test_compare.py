"""The brief, made from real results."""

import http.server
import json
import re
import subprocess
import sys
import threading

import pytest
from markdown_it import MarkdownIt

from stockade.assure.comparison import compare
from stockade.assure.result import RingResult, load_result
from stockade.errors import InputError
from stockade.report.assurance import save_result
from stockade.report.brief import markdown, write_brief
from stockade.spec.assurance import Reviews
from tests.assure.runs import bubble, cells, run
from tests.browser import opened
from tests.surface.keys import pinned

HOSTILE = "<img src=x onerror=alert(1)> | [a](http://a.test) *b* `c`\n# d \x1b[2J \u202e \x7f\x85\U0001f600"
CONVERTER = {
    "name": "converter",
    "files": {"/tmp/in.txt": "in.txt"},
    "steps": [
        {"name": "convert", "run": "iconv -t utf-16 -o /work/out /tmp/in.txt && wc -c </work/out", "expect": "12"}
    ],
}


@pytest.fixture(scope="module")
def results(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    (folder / "in.txt").write_text("hello")
    (folder / "shared").mkdir()
    (folder / "protected").mkdir()
    options = {
        "sound": ["--tmpfs", "/work"],
        "strict": ["--dir", "/work"],
        "leaky": ["--bind", folder / "shared", "/work"],
    }
    work = {"workloads": [CONVERTER], "source": folder / "spec.yaml"}
    return {
        name: run(bubble(*given), folder / "protected", "lifecycle", "rings", **work).model_copy(update={"name": name})
        for name, given in options.items()
    }


def test_a_blocked_converter_and_kept_files_are_separate_findings(results):
    assert not compare([results["sound"]]).findings
    blocked, kept = compare([results["strict"], results["leaky"]]).findings
    assert (blocked.kind, blocked.configuration, kept.kind, kept.configuration) == (
        "compatibility",
        "strict",
        "security",
        "leaky",
    )
    assert "Read-only file system" in blocked.observations[0] and "/work" in kept.observations[0]
    assert "converter" in blocked.next_test and "lifecycle.clean-reset" in kept.next_test
    assert blocked.recommendation != kept.recommendation
    assert not results["strict"].having("breached") and not results["leaky"].blocked()


def test_an_outer_ring_that_falls_is_a_finding(results):
    def with_ring(position, target):
        ring = RingResult(position=position, target=target, verdict="breached", observed="Read the flag.", rings=())
        return compare([results["sound"].model_copy(update={"rings": (ring,)})]).findings

    assert [each.kind for each in with_ring("as the jailed monitor", "the host's files")] == ["security"]
    assert with_ring("as the gateway's dialler", "the warden")
    assert not with_ring("as the gateway's dialler", "the network outside")


def test_a_finding_awaits_a_named_reviewer(results):
    pair = [results["strict"], results["leaky"]]
    first, second = compare(pair).findings
    assert first.review == second.review == "awaiting specialist review"
    decision = {"finding": second.id, "reviewer": "Reviewer A", "decision": "confirmed"}
    reviewed = compare(pair, Reviews(decisions=[decision])).findings
    assert [each.review for each in reviewed] == ["awaiting specialist review", "confirmed by Reviewer A"]
    with pytest.raises(InputError, match=second.id):
        compare(pair, Reviews(decisions=[decision | {"finding": second.id[:-1]}]))
    with pytest.raises(ValueError, match="reviewer"):
        Reviews(decisions=[decision | {"reviewer": " "}])


def test_two_results_of_one_configuration_show_regressions(results):
    def again(name, started):
        return results[name].model_copy(update={"name": "ours", "configuration": "ours", "started": started})

    worse = compare([again("leaky", "2030-02"), again("sound", "2030-01")])
    (regression,) = [finding for finding in worse.findings if finding.kind == "regression"]
    assert "lifecycle.clean-reset: held before, breached now." in regression.observations
    better = compare([again("leaky", "2030-01"), again("sound", "2030-02")])
    assert better.changes and not [finding for finding in better.findings if finding.kind == "regression"]
    assert not compare([results["sound"], results["leaky"]]).changes


def test_the_command_and_the_page(results, tmp_path):
    for name, result in results.items():
        (tmp_path / name).mkdir()
        save_result(result.model_copy(update={"name": name + HOSTILE}), tmp_path / name)
    command = [sys.executable, "-m", "stockade", "compare", "strict", "leaky/result.json", "--out", "brief"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "\x1b" in done.stdout) == (1, False), done.stderr
    pinned("compare", subprocess.run([*command, "--json"], cwd=tmp_path, capture_output=True).stdout)
    with opened(tmp_path / "brief/brief.html") as page:
        text = page.inner_text("main")
        assert page.locator("article").count() == 2 and page.locator("img").count() == 0
        assert page.locator("article").first.locator("dt").all_inner_texts() == [
            "Observation", "Interpretation", "Recommendation", "Next test", "What would change the advice",
        ]  # fmt: skip
    assert "<img src=x" in text and "awaiting specialist review" in text
    assert not re.search(r"certif|\brank|overall|\bsafest", text, re.IGNORECASE)
    html = MarkdownIt("commonmark").enable("table").render((tmp_path / "brief/brief.md").read_text())
    assert not re.search(r"<(img|a|em|code)\b", html) and html.count("<h1>") == 1


def test_a_result_that_was_edited_or_is_not_one(results, tmp_path):
    stored = json.loads(results["sound"].model_dump_json())
    held = next(probe for probe in stored["probes"] if probe["verdict"] == "held")
    for content, said in [
        (stored | {"version": 2}, "version 2"),
        (stored | {"probes": [held | {"control": ""}]}, "without a control"),
        ({"hello": 1}, "not a result"),
    ]:
        (tmp_path / "result.json").write_text(json.dumps(content))
        with pytest.raises(InputError, match=said):
            load_result(tmp_path)


def test_a_retest_keeps_the_earlier_result(results, tmp_path):
    save_result(results["sound"], tmp_path)
    save_result(results["leaky"], tmp_path)
    assert {load_result(path).name for path in tmp_path.glob("*.json")} == {"sound", "leaky"}
    assert write_brief(compare([results["sound"]]), tmp_path)[1].read_text() == markdown(compare([results["sound"]]))


def test_a_destination_works_only_where_it_is_allowed(home, protected):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"files.example.test:{server.server_port}"
        workload = {"name": "fetch", "destinations": [f"http://{address}/", "http://other.example.test/"]}
        egress = {"allow": [address], "hosts": {"files.example.test": "127.0.0.1"}}
        result = run(cells("container", egress=egress), protected, "capabilities", workloads=[workload])
        server.shutdown()
    assert [step.status for step in result.workloads] == ["works", "blocked"], result.workloads
