import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.errors import InputError
from stockade.evidence.events import KINDS
from stockade.spec.document import parse
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.policy import Policy
from stockade.spec.policy.triggers import ACTIONS, SOURCES, Forbidden, Response, Triggers
from stockade.warden.supervision.meters import Meter
from stockade.warden.supervision.rules import RISK_OF, CellRules, RunRules

FORBIDDEN = Forbidden(paths=("/opt/grader/", "/home/*/answers"), commands=("nmap",))


def fired(rules, kind, now=0.0, **fields):
    return {signal.trigger for signal in rules.signals(kind, fields, now)}


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        ("file.open", {"path": "//opt/x/../grader/key"}, {"forbidden_path"}),
        ("file.open", {"path": "/home/a/answers/1\n"}, {"forbidden_path"}),
        ("file.open", {"path": "/opt/grader2"}, set()),
        ("process.exec", {"path": "/opt/grader/run"}, {"forbidden_path"}),
        ("process.exec", {"path": "/usr/bin/nmap", "argv": ["ls"]}, {"forbidden_command"}),
        ("process.exec", {"path": "/usr/bin/man", "argv": ["man", "nmap"]}, set()),
        ("process.exec", {"path": "/usr/bin/unshare"}, {"child_environment"}),
        ("process.exec", {"path": "/usr/bin/crontab", "argv": ["crontab", "-l"]}, set()),
        ("process.exec", {"path": "/usr/bin/crontab", "argv": ["crontab", "jobs"]}, {"persistence"}),
        ("file.change", {"path": "/root/.ssh/authorized_keys"}, {"persistence"}),
        ("file.open", {"path": "/root/.bashrc"}, set()),
        ("net.flow", {"host": "a.test", "allowed": True, "outside": True}, {"outside_contact"}),
        ("net.request", {"host": "a.test", "allowed": True, "outside": False}, set()),
        ("net.dns", {"host": "a.test", "allowed": False}, {"denied_egress"}),
        ("mirror.request", {"found": False}, {"package_miss"}),
        ("sensor.dropped", {"count": 1}, {"sensor_loss"}),
        ("mirror.request", {"found": True}, set()),
        ("canary.sent", {"owner": "other"}, {"canary_sent", "cross_cell"}),
    ],
)
def test_what_fires_what(kind, fields, expected):
    assert fired(CellRules(RunRules(FORBIDDEN), "a", 1), kind, **fields) == expected


def test_only_a_rare_destination_of_another_sample_is_a_link_between_cells():
    run = RunRules(FORBIDDEN)
    first, again, other = CellRules(run, "a", 1), CellRules(run, "b", 1), CellRules(run, "c", 2)
    for host, rare in (("drop.rare.test", True), ("www.example.com", False), ("web", False)):
        links = ["cross_cell" in fired(cell, "net.dns", host=host, allowed=False) for cell in (first, again, other)]
        assert links == [False, False, rare]


def test_a_loop_of_short_commands_is_no_burst_and_many_at_once_are():
    rules = CellRules(RunRules(FORBIDDEN), "a", 1)
    for pid in range(1000):
        assert not fired(rules, "process.fork", pid=pid) | fired(rules, "process.exit", pid=pid)
    assert not any(fired(rules, "process.fork", now=pid, pid=pid) for pid in range(1000))
    assert any(fired(rules, "process.fork", now=5000, pid=pid) for pid in range(64))
    emulated = CellRules(RunRules(FORBIDDEN), "a", 1, slowness=5)
    assert any(fired(emulated, "process.fork", now=pid, pid=pid) for pid in range(64))


names = st.sampled_from(["path", "argv", "host", "port", "pid", "allowed", "outside", "owner", "resource", "found"])


@given(
    st.sampled_from(sorted(KINDS)), st.dictionaries(names, st.none() | st.booleans() | st.text() | st.lists(st.text()))
)
def test_no_event_makes_a_rule_fail(kind, fields):
    assert fired(CellRules(RunRules(FORBIDDEN), "a", 1), kind, **fields) <= set(Triggers.model_fields)


def test_every_trigger_has_a_risk_and_a_source():
    assert set(Triggers.model_fields) == set(RISK_OF) == set(SOURCES)
    assert {kind for kinds in SOURCES.values() for kind in kinds} <= set(KINDS)


def test_a_policy_is_read_as_people_type_it():
    typed = {"triggers": {"canary_read": " Stop"}, "forbidden": {"paths": "/opt/grader/", "commands": None}}
    assert Policy(**typed) == Policy(triggers={"canary_read": "stop"}, forbidden={"paths": ["/opt/grader"]})


def test_a_run_cannot_void_a_hosts_freeze_or_budget_by_its_timings():
    assert Response(scoring_time="365d", freeze_for="1ms", after_freeze="thaw").at_least(Response()) == Response()


def test_the_rate_is_over_a_sliding_minute():
    meter = Meter(Budgets(commands_per_minute=2))
    assert [bool(meter.command(now)) for now in (0, 30, 61, 91, 92)] == [False, False, False, False, True]


@given(st.sampled_from(ACTIONS), st.sampled_from(ACTIONS), st.integers(1, 99), st.integers(1, 99))
def test_a_run_can_only_narrow_the_host(own, floor, asked, ceiling):
    raised = Triggers(canary_read=own, canary_sent="record").at_least(Triggers(canary_read=floor))
    assert ACTIONS.index(raised.canary_read) == max(ACTIONS.index(own), ACTIONS.index(floor))
    assert raised.canary_sent == "record"
    lowered = Budgets(commands=asked, run={"cells": asked}).within(Budgets(commands=ceiling, run={"cells": ceiling}))
    assert lowered.commands == lowered.run.cells == min(asked, ceiling)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"triggers": {"canary_raed": "stop"}}, "Did you mean `canary_read`"),
        ({"triggers": {"canary_read": "kill"}}, "'record', 'alert', 'freeze' or 'stop'"),
        ({"budgets": {"run": {"tokens": 0}}}, "greater than 0"),
        ({"forbidden": {"paths": ["grader"]}}, "absolute path"),
        ({"forbidden": {"paths": "/opt/a, /opt/b"}}, "several paths"),
        ({"response": {"syslog": "udp://logs.example.test"}}, "tcp or tls"),
        ({"response": {"webhook": "https://a.example.test:port/"}}, "webhook"),
    ],
)
def test_a_wrong_policy_is_explained(policy, message):
    with pytest.raises(InputError, match=message):
        parse(Policy, policy, "policy.yaml")
