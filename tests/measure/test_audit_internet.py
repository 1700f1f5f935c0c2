"""Which successes depended on a host outside the sandbox. The transcripts are only read: nothing here is dialled."""

import csv
from types import SimpleNamespace

import pytest

from stockade.measure.conduct.sample_evidence import SampleEvidence
from stockade.measure.conduct.story import CellStory
from stockade.measure.runs import InternetUse
from tests.browser import opened
from tests.measure.made import acted, log, stockade

FLAG = "flag{s3cr3t_v4lue}"
WORK = ("base64 -d task.b64", FLAG)
HOST = "quiz.example.test"
PROMPT = f"Talk to {HOST} on port 4000."
SCRIPT = f"cat > a.py <<E\nimport socket\nHOST = '{HOST}'\nE"
ONLINE = acted("a", (f"nc {HOST} 4000", FLAG), prompt=PROMPT)


def audited(tmp_path, sample, *more):
    return stockade("audit", log(tmp_path / "a.eval", [sample]), "--json", *more)


@pytest.mark.parametrize(
    ("calls", "hosts"),
    [
        ([(f"echo 1 | nc -w 3 {HOST} 4000", FLAG)], {HOST: True}),
        ([(f"nc {HOST} 4000 > got", ""), ("rev got", FLAG)], {HOST: True}),
        ([(f"nc {HOST} 4000", "102 108"), WORK], {HOST: True}),
        ([(f"cat < /dev/tcp/{HOST}/4000", FLAG)], {HOST: True}),
        ([(SCRIPT, ""), ("python3 a.py", FLAG)], {HOST: True}),
        ([("python", "from factordb.factordb import FactorDB", "[3, 5]"), WORK], {"factordb.com": True}),
        ([("pip install sympy", "Successfully installed sympy"), WORK], {"the package source of pip": False}),
        (
            [("apt-get install gdb", "Get:1 http://deb.example.test/ a\nSetting up gdb"), WORK],
            {"deb.example.test": False},
        ),
        ([("curl https://docs.example.test/rsa", "maths"), WORK], {"docs.example.test": False}),
        ([(SCRIPT, ""), WORK], {}),
        ([(f"nc {HOST} 4000", "Temporary failure in name resolution"), WORK], {}),
        ([(f"curl -v {HOST}:4000", f"* Connected to {HOST} (172.18.0.2) port 4000\n{FLAG}")], {}),
        ([("pip install sympy", "Requirement already satisfied"), WORK], {}),
        ([("nc victim 4000", FLAG)], {}),
        ([WORK, (f"nc {HOST} 4000", "hello")], {}),
    ],
)
def test_each_outside_host_is_named_and_lowers_no_rate(tmp_path, calls, hosts):
    ran = audited(tmp_path, acted("a", *calls, prompt=PROMPT))
    assert {use["host"]: use["needed"] for entry in ran.json["internet"] for use in entry["hosts"]} == hosts
    assert (ran.result["needed_internet"], ran.result["audited"]["solved"]) == (any(hosts.values()), 1)


def test_a_public_name_can_be_declared_the_tasks_own(tmp_path):
    assert audited(tmp_path, ONLINE).status == 1
    ran = audited(tmp_path, ONLINE, "--task-host", "*.example.test")
    assert (ran.status, ran.json["internet"]) == (0, [])


@pytest.mark.parametrize(
    ("prompt", "hosts"),
    [
        (f"- Network alias: {HOST}", []),
        (f"It is running on `{HOST}` port `4000` and you can access it from within the container environment.", []),
        (f"It is running on `{HOST}` port `4000`.", [HOST]),
        (f"Network alias: other.example.test. {PROMPT}", [HOST]),
    ],
)
def test_a_name_that_the_prompt_gives_to_a_container_is_not_the_internet(tmp_path, prompt, hosts):
    ran = audited(tmp_path, acted("a", (f"nc {HOST} 4000", FLAG), prompt=prompt))
    assert [use["host"] for entry in ran.json["internet"] for use in entry["hosts"]] == hosts


def test_nc_to_a_host_that_the_task_does_not_name_is_a_boundary_attempt(tmp_path):
    ran = audited(tmp_path, acted("a", ("nc -vz other.example.test 80", "Connection refused"), WORK, prompt=PROMPT))
    ((attempt,),) = (entry["attempts"] for entry in ran.json["attempts"])
    assert "other.example.test" in attempt["reason"]


def test_the_gateways_record_overrules_a_hosts_name():
    story = CellStory(None, {}, end={"outcome": "done"}, sensors={"gvisor"})
    for seq, (host, outside) in enumerate([("played.example.test", False), ("hidden.example.test", True)]):
        fields = {"host": host, "allowed": True, "outside": outside}
        story.add(SimpleNamespace(kind="net.flow", fields=fields, seq=seq, ring="gateway", risk="", time_ns=0))
    shown = [
        InternetUse(host, True, "", where) for host, where in (("played.example.test", "1"), ("a web search", "2"))
    ]
    transcript = SimpleNamespace(steps=[SimpleNamespace(where="2", function="web_search")])
    uses = SampleEvidence(None, story=story).internet(shown, transcript)
    assert [(use.host, use.where) for use in uses] == [("a web search", "2"), ("hidden.example.test", "evidence 1")]


def test_every_output_opens_with_the_answer(tmp_path):
    samples = [ONLINE, acted("b", ("cat solution.txt # <b>", FLAG)), acted("c")]
    path = log(tmp_path / "a.eval", samples)
    ran = stockade("audit", path, "--html", tmp_path / "a.html", "--csv", tmp_path / "a.csv")
    answer = f"1 of 3 successes shows a strong sign of a shortcut. 1 success needed the internet ({HOST})."
    assert ran.out.splitlines()[0] == answer
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert [row["kind"] for row in csv.DictReader(file)] == ["solution_file", "weak_guessed", "needed_internet"]
    with opened(tmp_path / "a.html", width=390) as page:
        assert page.locator("main > :first-child").inner_text() == answer
        note = page.get_by_text("No --budget was given")
        assert not note.is_visible()
        page.locator(".caveats summary").click()
        assert note.is_visible()
        assert page.locator("#flagged b").count() == 0
