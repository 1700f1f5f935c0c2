"""What a later release may add changes no digest, and what it may write is named as newer."""

import json
from dataclasses import asdict, replace

import pytest
from pydantic import create_model

from stockade.cell.microvm.store import GuestStore, Kernel, Root
from stockade.errors import HostError, InputError
from stockade.evidence.seal import Stamp, read_seal, signing_key
from stockade.evidence.verify import verify
from stockade.measure.stats.rates import read_prices
from stockade.measure.stats.trend import read_releases
from stockade.programme.gates.records import open_record
from stockade.spec.assurance import Assurance, load_assurance
from stockade.spec.digests import digest_of
from stockade.spec.home import Home
from stockade.spec.plan.loading import load_policy
from stockade.spec.plan.plan import Plan, load_plan
from stockade.spec.plan.samples import read_sample_ids
from stockade.spec.plan.scope import Scope, scope_of
from stockade.spec.policy.budgets import Budgets
from stockade.spec.policy.policy import Policy
from stockade.spec.versions import NewerFormatError
from tests.evidence.records import open_chain
from tests.measure.made import log, report, sample, stockade
from tests.plan.plans import write_plan


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_HOME", str(tmp_path))
    return Home(tmp_path)


def grown(model, **fields):
    """The model as a later release might have it."""
    return create_model(model.__name__, __base__=model, added=(int, 7), **fields)


def test_a_new_key_changes_no_digest_until_it_is_set(tmp_path):
    budgets = grown(Budgets)
    policy = grown(Policy, budgets=(budgets, budgets()))
    for stated in ({}, {"budgets": {"cpus": 1}}):
        assert policy(**stated).digest() == Policy(**stated).digest() != policy(**stated, added=8).digest()
    assert grown(Assurance)().digest() == Assurance().digest()
    plan = load_plan(write_plan(tmp_path))
    later = grown(Plan)(**dict(plan) | {"containment": plan.containment.model_dump()})
    scope = scope_of(plan, tmp_path)
    assert (later.record().digest, scope_of(later, tmp_path)) == (plan.record().digest, scope)
    assert grown(Scope)(**dict(scope)).digest() == scope.digest()


def test_a_policy_is_its_settings_however_they_are_spelled(tmp_path):
    spelled = {"isolation": "auto", "budgets": {"memory": "2GiB"}, "response": {"contacts": ["On call"]}}
    assert Policy(**spelled).digest() == Policy(**Policy().model_dump()).digest() == digest_of({})
    others = [{"egress": {"sink": True}}, {"response": {"freeze_for": 1}}, {"build": {"budgets": {"memory": "2GiB"}}}]
    assert len({Policy(**stated).digest() for stated in [{}, *others]}) == 4
    one, other = (
        load_plan(write_plan(tmp_path, containment={"recovery_owner": name})) for name in ("A team", "B team")
    )
    assert one.policy().digest() == other.policy().digest() and one.record().digest != other.record().digest


def test_a_monitor_is_one_row_whichever_defaults_its_log_spells_out(tmp_path):
    monitors = [{}, {"on_forbidden": "defer", "rules": [], "model": None}, {"on_forbidden": "stop"}]
    for number, monitor in enumerate(monitors):
        plan = {"terms": {"monitor": {"enforce": True, **monitor}}}
        log(tmp_path / f"{number}.eval", [sample(f"task-{number}")], metadata={"stockade_plan": plan})
    assert sorted(result["tasks"] for result in report(tmp_path).json["results"]) == [1, 2]


@pytest.mark.parametrize("read", [load_policy, load_plan, load_assurance, read_prices, read_releases])
def test_a_newer_file_is_named_before_all_else_that_is_odd_in_it(tmp_path, read):
    (path := tmp_path / "file.yaml").write_text("evaluation: {}\nversion: 2\n")
    with pytest.raises(NewerFormatError, match=r"file\.yaml: a newer Stockade wrote it, as version 2") as caught:
        read(path)
    assert caught.value.fix == "Upgrade Stockade."


def test_a_newer_policy_inside_a_plan_and_a_newer_selection(tmp_path):
    with pytest.raises(NewerFormatError):
        load_plan(write_plan(tmp_path, containment={"policy": {"version": 2}}))
    (path := tmp_path / "ids.txt").write_text("# stockade selection, version 2. ctf\na\n")
    with pytest.raises(NewerFormatError):
        read_sample_ids(path)


@pytest.mark.parametrize(("read", "value"), [(read_prices, "{input: 1, output: 2}"), (read_releases, "2026-01-31")])
def test_version_is_no_model(tmp_path, read, value):
    for version in ("", "version: 1\n"):
        (path := tmp_path / "file.yaml").write_text(f"{version}m: {value}\n")
        assert list(read(path)) == ["m"]
    path.write_text(f"version: {value}\nm: {value}\n")
    with pytest.raises(InputError, match="is no version"):
        read(path)


@pytest.mark.parametrize("where", ["sample", "log"])
def test_a_newer_log_is_not_counted(tmp_path, where):
    own = {"stockade": {"version": 1 + (where == "sample")}}
    path = log(
        tmp_path / "a.eval", [sample("a", metadata=own)], metadata={"stockade_plan": {"version": 1 + (where == "log")}}
    )
    ran = report(path)
    assert (ran.status, "a newer Stockade wrote it" in ran.err) == (2, True)


def test_a_seal_is_newer_only_if_it_is_signed_so(host):
    (chain := open_chain(host)).close()
    path = chain.folder / "seal.json"
    seal = read_seal(path)

    def listed():
        return stockade("evidence", "list", "--json").json["runs"][0]["state"]

    path.write_text(path.read_text().replace('"v": 1', '"v": 2'))
    checked = verify(chain.folder)
    assert (checked.state, listed()) == ("broken", "damaged")
    assert "signature does not match" in checked.problem and "if a newer Stockade wrote it" in checked.problem
    path.write_bytes(replace(seal, v=2).signed(signing_key(host)))
    assert listed() == "newer"
    with pytest.raises(NewerFormatError):
        verify(chain.folder)


def test_a_gates_record_is_newer_only_if_it_is_signed_so(host):
    def sealed(body, signed):
        stamp = Stamp.issue(host, digest_of(signed), 0)
        (path := host.path / "record.json").write_text(json.dumps(body | {"seal": asdict(stamp)}))
        return path

    opened = open_record(sealed({"version": 2}, {"version": 1}), None)
    assert opened.state == "broken"
    assert "changed after it was sealed" in opened.problem and "if a newer Stockade wrote it" in opened.problem
    with pytest.raises(NewerFormatError):
        open_record(sealed({"version": 2}, {"version": 2}), None)


@pytest.mark.parametrize("name", ["root", "kernel-own"])
@pytest.mark.parametrize(("spoil", "said"), [('"version": 2', "a newer Stockade"), ('"version"', "not readable")])
def test_nothing_is_pruned_while_a_guests_record_cannot_be_read(host, name, spoil, said):
    store = GuestStore(host)

    def blob(text):
        (path := host.path / "file").write_text(text)
        return store.add(path)

    disk, image, unnamed = blob("disk"), blob("kernel"), blob("old")
    store.save("root", Root(recipe="", disk=disk, busybox=disk, extra_packages=("gdb",), packages={}))
    store.save("kernel-own", Kernel(origin="", image=image, uncompressed=image, modules_disk=image, boot_modules={}))
    whole = (path := store.path / f"{name}.json").read_text()
    path.write_text(whole.replace('"version": 1', spoil))
    with pytest.raises(HostError, match=f"{name}.json: {said}"):
        store.prune()
    assert {each.name for each in store.path.glob("blobs/*")} == {disk, image, unnamed}
    path.write_text(whole)
    store.prune()
    assert {each.name for each in store.path.glob("blobs/*")} == {disk, image}
