"""The pure functions: names, addresses, the allow-list, the host's ceiling and drafts. Nothing here opens a socket."""

import datetime
import socket
from ipaddress import ip_address

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stockade.errors import InputError
from stockade.gateway.dialler import vet
from stockade.gateway.rules import Refusal, Rule, Rules
from stockade.spec.addresses import is_global_unicast
from stockade.spec.document import parse
from stockade.spec.names import NOT_LISTED, Destination, host_name
from stockade.spec.plan.loading import load_policy
from stockade.spec.policy.drafting import draft_allow_list
from stockade.spec.policy.egress import Egress


def egress(**fields):
    return parse(Egress, fields, "policy.yaml")


def allows(entries, name, port, now=0):
    try:
        return Rules(Rule(entry.to, entry.mode) for entry in entries).decide(name, port, now)
    except Refusal:
        return None


@pytest.mark.parametrize("text", ["", "egress: {}", "egress: {allow: []}", "egress:\n  allow:\n  hosts:\n"])
def test_saying_nothing_allows_nothing(tmp_path, text):
    (path := tmp_path / "policy.yaml").write_text(text)
    empty = load_policy(path).egress
    assert (empty.entries(["a.test"]), empty.sink) == ((), None)


@pytest.mark.parametrize(
    "name",
    [
        *("", "a.test.", ".a.test", "a..test", "[a.test]", "a.test\0.b.test", "a.test\n", " a.test", "a_b.test"),
        *(
            "-a.test",
            "\u212a.test",
            "b\u00fccher.test",
            "a%2etest",
            "a@b.test",
            "x" * 64 + ".test",
            "a." * 126 + "test",
        ),
        *("127.0.0.1", "127.1", "0x7f000001", "2130706433", "[::1]", "*", "*.*.test", "a*.b.test", "a.*.test"),
    ],
)
def test_what_is_not_a_name_is_refused_everywhere(name):
    assert host_name(name) is None
    with pytest.raises(InputError):
        egress(allow=[f"{name}:443"])


@given(st.text("aAxX019.-", max_size=12))
def test_no_name_is_also_a_number(text):
    if name := host_name(text):
        assert host_name(name) == name == text.lower()
        with pytest.raises(OSError):
            socket.inet_aton(name)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"allow": ["a.test"]}, "`allow.0`: expected name:port"),
        ({"allow": ["a.test:0"]}, "port from 1 to 65535"),
        ({"allow": ["https://a.test:443"]}, "no scheme or path"),
        ({"allow": ["10.0.0.1:80"]}, "egress.hosts"),
        ({"allow": ["*.test:443"]}, "two labels"),
        ({"allow": ["mirror.stockade.internal:80"]}, "Stockade's own"),
        ({"allow": "a.test:443"}, "expected a list"),
        ({"allow": [{"a.test": 443}]}, "no space after the colon"),
        ({"allow": ["a.test:443", "A.test:443"]}, "given twice"),
        ({"allow": [{"to": "a.test:443", "authorized_by": "x"}]}, "Did you mean `authorised_by`"),
        ({"allow": [{"to": "a.test:443", "expires": 2030}]}, "expected a date"),
        ({"allow": [{"to": "a.test:443", "expires": "01/02/2030"}]}, "expected a date"),
        ({"allow": [{"to": "a.test:443", "mode": "raw", "secret": {"env": "KEY"}}]}, "mode: intercept"),
        ({"allow": [{"to": "*.a.test:443", "secret": {"env": "KEY"}}]}, "exact name"),
        ({"allow": [{"to": "a.test:443", "secret": {}}]}, "either `env` or `file`"),
        ({"hosts": {"a.test": "10.0.0.0/8"}}, "address"),
        ({"hosts": {"a.test": "10.0.0.1", "A.test": "10.0.0.2"}}, "given twice"),
        ({"limits": {"connections": 0}}, "greater than 0"),
    ],
)
def test_a_mistake_is_named(fields, message):
    with pytest.raises(InputError) as error:
        egress(**fields)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "secret", ["sk-live-0123456789", {"env": "sk-live-0123456789"}, {"value": "sk-live-0123456789"}]
)
def test_a_secret_typed_into_the_policy_is_refused(secret):
    with pytest.raises(InputError):
        egress(allow=[{"to": "a.test:443", "secret": secret}])


@pytest.mark.parametrize("text", ["2030-01-31", "'2030-01-31'", "2030-01-31 00:00:00", "2030-01-31T01:00:00+01:00"])
def test_an_expiry_is_the_same_moment_however_it_is_written(text):
    parsed = egress(**yaml.safe_load(f"allow: [{{to: 'a.test:1', expires: {text}}}]"))
    assert parsed.allow[0].expires == datetime.datetime(2030, 1, 31, tzinfo=datetime.UTC)
    assert Egress.model_validate_json(parsed.model_dump_json()) == parsed


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "10.1.2.3", "100.100.100.200", "127.0.0.1", "169.254.169.254", "168.63.129.16", "172.31.0.1"),
        *("192.0.0.192", "192.168.0.1", "198.18.0.2", "203.0.113.9", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
        *("::", "::1", "::ffff:44.77.0.2", "::44.77.0.2", "64:ff9b::a00:1", "64:ff9b:1::1", "2002:a00:1::", "2001::1"),
        *("2a77::5efe:a00:1", "2001:db8::1", "fd00:ec2::254", "fe80::1", "fec0::1", "ff0e::1"),
    ],
)
def test_one_inward_answer_spoils_them_all(address):
    public = [ip_address("44.77.0.2"), ip_address("2a77::2")]
    assert vet(public, lambda _: False) == public
    with pytest.raises(Refusal, match="not global unicast"):
        vet([*public, ip_address(address)], lambda _: False)


@given(st.ip_addresses())
def test_we_are_never_looser_than_the_standard_library(address):
    assert not is_global_unicast(address) or (address.is_global and not address.is_multicast)


def test_a_wildcard_is_one_whole_label_and_yields_to_an_exact_entry():
    rules = Rules([Rule("*.a.test:443"), Rule("old.a.test:443", expires=10)])
    assert rules.decide("b.a.test", 443, 20).to == "*.a.test:443"
    for name, port in [("a.test", 443), ("c.b.a.test", 443), ("ba.test", 443), ("b.a.test", 80), ("old.a.test", 443)]:
        with pytest.raises(Refusal):
            rules.decide(name, port, 20)


def test_cautions_name_each_wide_door():
    wide = egress(allow=["*.a.test:1", {"to": "b.test:1", "mode": "raw", "expires": "2020-01-01"}, "c.test:1"])
    assert [note.split()[:2] for note in wide.cautions()] == [
        ["*.a.test:1", "is"],
        ["b.test:1", "expired"],
        ["b.test:1", "is"],
    ]


def test_adoption_neither_loosens_an_entry_nor_reaches_a_pin():
    policy = egress(
        adopt_allow_domains=True, allow=[{"to": "*.a.test:443", "mode": "intercept"}], hosts={"db.lab.test": "10.0.0.1"}
    )
    entries = policy.entries(["B.a.test", "*.a.test", "db.lab.test", "*.lab.test", "C.test"])
    assert [entry.to for entry in entries] == ["*.a.test:443", "c.test:80", "c.test:443"]
    with pytest.raises(InputError, match="cannot be adopted"):
        policy.entries(["*"])


@pytest.mark.parametrize(
    "fields",
    [
        {"allow": ["b.test:443"]},
        {"allow": ["a.test:80"]},
        {"allow": [{"to": "a.test:443", "mode": "raw"}]},
        {"allow": ["a.test:443"], "hosts": {"a.test": "10.0.0.1"}},
        {"adopt_allow_domains": True},
    ],
)
def test_a_run_cannot_open_what_the_host_does_not(fields):
    ceiling = egress(allow=["a.test:443"])
    assert egress(allow=["a.test:443"]).within(ceiling).allow == ceiling.allow
    with pytest.raises(InputError, match="host policy does not permit"):
        egress(**fields).within(ceiling)


def test_a_host_entrys_authority_is_never_dropped_in_silence():
    with pytest.raises(InputError, match="only a run's own policy"):
        egress(allow=["a.test:443"]).within(egress(allow=[{"to": "a.test:443", "ca_file": "ca.pem"}]))


def test_the_hosts_terms_and_limits_apply():
    ceiling = egress(allow=[{"to": "*.a.test:443", "expires": "2030-01-01"}], limits={"connections": 4})
    run = egress(allow=[{"to": "b.a.test:443", "expires": "2031-01-01"}], limits={"idle": "1h"}).within(ceiling)
    assert (run.allow[0].expires.year, run.limits.connections, run.limits.idle) == (2030, 4, 3600)
    assert egress().within(ceiling).allow == ()


_PATTERNS = st.sampled_from(["a.x.test", "b.x.test", "*.x.test", "x.test"])
_ENTRIES = st.dictionaries(_PATTERNS, st.sampled_from(["raw", "verify", "intercept"]))


@given(_ENTRIES, _ENTRIES)
def test_nothing_under_a_ceiling_is_looser_than_it(wanted, permitted):
    run, ceiling = (
        egress(allow=[{"to": f"{name}:1", "mode": mode} for name, mode in each.items()]) for each in (wanted, permitted)
    )
    try:
        narrowed = run.within(ceiling)
    except InputError:
        return
    strictness = ["raw", "verify", "intercept"].index
    for name in ("a.x.test", "b.x.test", "c.x.test", "x.test"):
        if rule := allows(narrowed.allow, name, 1):
            assert allows(run.allow, name, 1)
            assert strictness(rule.mode) >= strictness(allows(ceiling.allow, name, 1).mode)


def test_a_draft_is_a_policy_for_what_was_refused():
    denied = {"allowed": False, "reason": NOT_LISTED}
    draft = draft_allow_list(
        [
            ("net.dns", {"host": "a.test", "type": "A", **denied}),
            ("net.dns", {"host": "a.test", "type": "AAAA", **denied}),
            ("net.dns", {"host": "used.test", "type": "A", "allowed": True}),
            ("net.dns", {"host": "old.test", "type": "A", "allowed": False, "reason": "the exception has expired"}),
            ("net.flow", {"host": "b.test", "protocol": "tcp", "port": 8443, **denied}),
            ("net.flow", {"address": "44.77.0.2", "protocol": "tcp", "port": 22, **denied}),
        ]
    )
    assert [entry.to for entry in egress(**yaml.safe_load(draft)["egress"]).allow] == ["b.test:8443", "a.test:443"]
    assert "44.77.0.2 port 22" in draft
    assert draft_allow_list([]) == ""
    assert "were not seen" in draft_allow_list([("net.unobserved", {})])


@given(st.lists(st.text() | st.from_regex(r"[a-z*]{1,3}\.test[\n :#]?", fullmatch=True), max_size=5))
def test_a_workload_cannot_write_into_a_draft(names):
    denied = {"allowed": False, "reason": NOT_LISTED, "type": "A", "protocol": "tcp", "port": 1}
    events = [
        (kind, {"host": name, "address": f"::1%{name}", **denied}) for name in names for kind in ("net.dns", "net.flow")
    ]
    draft = draft_allow_list(events)
    assert draft.isascii()
    for text in (yaml.safe_load(draft) or {"egress": {"allow": []}})["egress"]["allow"]:
        assert not Destination.parse(text).wild
