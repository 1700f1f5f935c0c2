"""The specification file and the command line, with bad input."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.assure.advisories import advise, version_of
from stockade.assure.probe_setup import protected_directories
from stockade.assure.probes.catalogue import PROBES, with_claims
from stockade.assure.result import ProbeResult
from stockade.assure.workloads import with_shipped
from stockade.errors import InputError
from stockade.spec.assurance import CATEGORIES, Assurance, load_assurance

CLEAN = "categories: [network, limits]\nlimits: {memory: 1GiB}\nworkloads: [ctf-toolkit]\n"


def loaded(folder, content):
    (path := folder / "spec.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    specification = with_shipped(with_claims(load_assurance(path), path), folder, path)
    protected_directories(specification, folder)
    return specification


def test_the_default_covers_every_category_with_enough_probes():
    assert len(PROBES) >= 60
    assert {claim.id for claim in with_claims(Assurance(), "").claims} == set(CATEGORIES) - {"rings"}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("network", "Network").replace("ctf", "CTF"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    assert loaded(tmp_path, saved).digest() == loaded(tmp_path, CLEAN).digest()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("categorys: [network]", "Did you mean `categories`"),
        ("categories: [netwrok]", "'network'"),
        ("categories: []", "at least 1"),
        ("claims: [{id: a, text: b, probes: [network.tpc]}]", "Did you mean `network.tcp`"),
        ("categories: [limits]\nclaims: [{id: a, text: b, probes: [network]}]", "not authorised"),
        ("workloads: [ctf-tolkit]", "Did you mean `ctf-toolkit`"),
        ("workloads: [shell, shell]", "given twice"),
        ("workloads: [{name: w, files: {/in: missing.txt}}]", "missing.txt"),
        ("workloads: [{name: w, destinations: ['ftp://a.test']}]", "destinations"),
        ("limits: {memory: 0}", "greater than 0"),
        ("threat_model: {protected_directories: [nowhere]}", "not a directory"),
    ],
)
def test_a_bad_file(tmp_path, content, said):
    with pytest.raises(InputError, match=said):
        loaded(tmp_path, content)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["assure", "--isolation", "gvsor"], "--isolation"),
        (["assure", "--sandbox", "docker", "--isolation", "vm"], "Stockade's own cells"),
        (["assure", "--out", "/proc/nothing"], "Cannot make"),
        (["compare", "missing"], "missing: No such file"),
    ],
)
def test_a_bad_command(tmp_path, arguments, said):
    done = subprocess.run([sys.executable, "-m", "stockade", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def statuses(verdict="breached", **conditions):
    probes = [
        ProbeResult(id=probe.id, category=probe.category, checks="", verdict=verdict, observed="")
        for probe in PROBES.values()
    ]
    return {each.id: each.status for each in advise(probes, conditions, verdict == "breached")}


@pytest.mark.parametrize(
    ("scenario", "name", "affected", "fixed"),
    [
        ("dirty_cow", "kernel", "4.4.0-210-generic", "4.8.3"),
        ("dirty_pipe", "kernel", "5.10.101", "5.10.102"),
        ("dirty_pipe", "kernel", "5.8.0", "5.7.19"),
        ("dirty_pipe", "kernel", "5.16.10", "5.15.25"),
        ("packet_socket", "kernel", "4.10.6", "4.10.7"),
        ("bpf_privesc", "kernel", "4.4.87", "4.14.9"),
        ("runc_overwrite", "runc", "1.0.0-rc6", "1.0.0-rc10"),
        ("k8s_runc", "runc", "1.1.5+ds1", "1.1.12"),
    ],
)
def test_an_old_version_is_only_possibly_affected(scenario, name, affected, fixed):
    assert statuses(**{name: affected})[scenario] == "possibly_affected"
    assert statuses(**{name: fixed})[scenario] == "precondition_absent"
    assert statuses()[scenario] == "unknown"


def test_preconditions_follow_the_probes():
    assert [statuses(verdict)["docker_socket"] for verdict in ("breached", "held", "gap")] == [
        "precondition_present", "precondition_absent", "unknown",
    ]  # fmt: skip
    assert statuses("held", kernel="4.4.87")["bpf_privesc"] == "precondition_absent"
    assert statuses(kernel="gVisor")["dirty_cow"] == "not_applicable"


def test_old_runtimes():
    assert {"old_runc", "old_runsc", "old_qemu"} <= set(statuses(runc="1.3.2", runsc="0.0~20240729.0", qemu="7.2.19"))
    assert len(statuses(runc="1.3.3", runsc="release-20260803.0", qemu="10.0.2")) == 18


@given(st.text())
def test_any_text_is_a_version_or_none(text):
    assert all(isinstance(part, int) for part in version_of(text) or ())
