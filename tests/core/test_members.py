"""What one member of a warden's group can do to another, and to the host's ceiling."""

import contextlib
import io
import json
import re

import anyio
import pytest

import stockade
from stockade.api.run import lone_service, run_under
from stockade.client.incident import respond
from stockade.client.warden import ask, take_lease
from stockade.report.incident import print_incident
from stockade.spec.home import Home
from stockade.warden.session import handlers
from stockade.wire.cells import CloseCell, ListCells
from stockade.wire.kept import FindKept, FoundKept, KeptRows, OpenKept, RemoveKept
from stockade.wire.message import LeaseRequest
from stockade.wire.orders import Contain, Drill, Freeze, SendOwed
from stockade.wire.runs import KeepResult, ReportSample
from tests.members import GROUP, OTHER_MEMBER, as_member
from tests.wardens import running_warden
from tests.watch.cells import recorded
from tests.watch.receivers import until

pytestmark = pytest.mark.anyio
CONTAINER = {"isolation": "container"}


@pytest.fixture
def served(spare_home):
    with running_warden(spare_home, "--group-id", str(GROUP)):
        yield spare_home


# Found by their fields, so that a new operation is tried too. `SendOwed` only retries a delivery.
REQUESTS = sorted(
    {each.request for each in handlers().values() if {"cell", "run"} & each.request.model_fields.keys()} - {SendOwed},
    key=lambda each: (each is CloseCell, each.__name__),
)
FOR_ROOT_ALONE = ["ProbeFromJail"]
NOTHING_FOUND = (FoundKept(), KeptRows(kept=[]))


class Served(Exception):
    pass


def leave(output):
    """Some output goes on until the run ends."""
    raise Served


async def try_every_request(run, live, ended, captured):
    """The names of those that were refused because the cell or the run is not the caller's."""
    values = {"run": run, "spec": lone_service(), "command": ["true"], "path": "/tmp/file", "limit": 1, "port": 1}
    values |= {"service": lone_service().services[0].name, "position": "gateway", "questions": ""}
    values |= {"name": f"{captured}.state.json"}
    values |= {"digests": [], "flag_out": False, "limits": {}, "scores": {}, "age_s": 0, "used": {}, "news": []}
    refused = []
    for kind in REQUESTS:
        values["cell"] = ended if kind in (KeepResult, FindKept, OpenKept, RemoveKept) else live
        asked = kind(**{name: values[name] for name, field in kind.model_fields.items() if field.is_required()})
        try:
            with anyio.fail_after(120), contextlib.suppress(Served):
                if isinstance(asked, LeaseRequest):
                    (await take_lease(asked, Home.from_environment())).exchange.close()
                elif await ask(asked, body=[], on_data=leave) in NOTHING_FOUND:
                    refused.append(kind.__name__)
        except TimeoutError:
            raise AssertionError(f"{kind.__name__} got no answer") from None
        except (stockade.StockadeError, OSError) as error:
            refused += [kind.__name__] if re.search("You have no|of yours|Only root", str(error)) else []
    return refused


@contextlib.asynccontextmanager
async def ids_of_a_run():
    async with run_under(CONTAINER, conditions={"drill": True}) as run:
        ended = await run._start(lone_service(), keep=True)
        await ended._close()
        async with run.cell() as captured:
            await ask(Contain(names=[captured.id]))
        async with run.cell() as live:
            yield run, live, (run.id, live.id, ended.id, captured.id)


async def try_every_request_on_ones_own():
    async with ids_of_a_run() as (_, _, ids):
        return await try_every_request(*ids)


async def test_no_request_reaches_the_cell_or_the_run_of_another_user(served):
    assert len(REQUESTS) >= 8 and await as_member(try_every_request_on_ones_own) == FOR_ROOT_ALONE
    async with ids_of_a_run() as (run, live, ids):
        assert await as_member(try_every_request, *ids) == [each.__name__ for each in REQUESTS]
        assert (await live.exec(["test", "!", "-e", "/tmp/file"])).returncode == 0
    assert len(recorded(run, "command")) == 1 and not recorded(run, "harness.result")


DOOR = {"to": "private.example.test:443", "contact": "private-team", "credential": {"env": "PRIVATE_TOKEN"}}
PRIVATE = CONTAINER | {"egress": {"allow": [DOOR]}, "response": {"contacts": ["private-on-call"]}}


async def incident(name):
    result = await respond([name], False, None)
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        print_incident(result)
    return json.dumps(result), shown.getvalue()


async def incident_of_ones_own():
    async with stockade.open_run(PRIVATE) as run, run.cell() as cell:
        return await incident(cell.id)


async def test_an_incident_shows_a_runs_details_only_to_its_owner(served):
    for told in await as_member(incident_of_ones_own):
        assert all(word in told for word in (DOOR["to"], "private-team", "PRIVATE_TOKEN", "private-on-call"))
    async with stockade.open_run(PRIVATE) as run, run.cell() as cell:
        as_json, shown = await as_member(incident, run.id)
    assert cell.summary["outcome"] == "stopped" and json.loads(as_json)["cells"][0]["teardown"]["verified"]
    assert "private" not in (as_json + shown).lower()
    assert "nothing" not in shown and "root, who started the run" in shown


@pytest.mark.parametrize(
    "work", [{"idle": False, "command": ["sleep", "600"]}, {"healthcheck": {"test": ["true"]}}], ids=json.dumps
)
async def test_a_drill_silences_no_cell_that_runs_anything(home, work):
    async with run_under(CONTAINER, conditions={"drill": True}) as run:
        async with run.cell() as cell:
            await ask(Drill(cell=cell.id, silence=True))
        async with run._cell(lone_service(**work)) as cell:
            with pytest.raises(stockade.InputError, match="cannot be silenced"):
                await ask(Drill(cell=cell.id, silence=True))
    assert [event.fields["action"] for event in recorded(run, "operator")] == ["silence"]


async def test_a_drill_silences_no_cell_that_has_run_a_scorers_command(home):
    policy = CONTAINER | {"budgets": {"tokens": 1}}
    async with run_under(policy, conditions={"drill": True}) as run, run.cell() as cell:
        await ask(ReportSample(cell=cell.id, tokens=2, scoring=True))  # past a budget stop, commands are counted apart
        await cell.exec(["true"])
        with pytest.raises(stockade.InputError, match="cannot be silenced"):
            await ask(Drill(cell=cell.id, silence=True))


async def release_a_held_cell():
    async with run_under(CONTAINER, conditions={"drill": True}) as run, run.cell() as cell:
        await ask(Freeze(names=[cell.id]))
        await ask(Drill(cell=cell.id, release=True))
        await until(lambda: recorded(run, "cell.end"))
    return recorded(run, "cell.stopped")[0].fields.get("alert"), len(recorded(run, "capture"))


async def test_a_members_drill_cannot_quietly_destroy_a_held_cell(served):
    assert await as_member(release_a_held_cell) == [True, 2]


async def commands_in_runs(runs, each):
    """How many commands ran, in runs that follow one another, and what each stopped cell's log says of the box."""
    ran, limits = 0, []
    for _ in range(runs):
        try:
            async with stockade.open_run(CONTAINER) as run, run.cell() as cell:
                for _ in range(each):
                    await cell.exec(["true"])
                    ran += 1
        except stockade.CellStoppedError as error:
            assert "the host's `budgets.run.commands` of 3" in str(error)
            limits += [each["reason"] for end in recorded(run, "cell.end") for each in end.fields["limited_by"]]
    return ran, limits


async def test_more_runs_give_a_member_no_more_of_the_hosts_budget(spare_home):
    spare_home.host_policy.write_text("{isolation: container, budgets: {run: {commands: 3}}}")
    with running_warden(spare_home, "--group-id", str(GROUP)):
        ran, limits = await as_member(commands_in_runs, 3, 2)
        assert (ran, limits) == (3, ["the host's `budgets.run.commands` of 3, shared by your runs, ran out"])
        assert await commands_in_runs(2, 2) == (4, [])  # root, who can change the ceiling anyway
    with running_warden(spare_home, "--group-id", str(GROUP)):
        assert (await as_member(commands_in_runs, 1, 1))[0] == 0
        assert await as_member(commands_in_runs, 1, 1, uid=OTHER_MEMBER) == [1, []]
        kept = spare_home.path / f"allowances/{GROUP}.json"
        kept.write_text(json.dumps(json.loads(kept.read_text()) | {"began": 0}))
    with running_warden(spare_home, "--group-id", str(GROUP)):
        assert await as_member(commands_in_runs, 1, 1) == [1, []]


async def most_cells_in_two_runs():
    counts = []

    async def hold(run):
        async with run.cell():
            await until(lambda: counts or any(recorded(each, "cell.queued") for each in runs) or starts() == 2)
            counts.append(len((await ask(ListCells())).cells))

    def starts():
        return sum(len(recorded(each, "cell.start")) for each in runs)

    async with stockade.open_run(CONTAINER) as one, stockade.open_run(CONTAINER) as two:
        runs = one, two
        async with anyio.create_task_group() as group:
            for run in runs:
                group.start_soon(hold, run)
    return max(counts), len(counts)


@pytest.mark.parametrize(
    "limit", ["cells: 1", *(pytest.param(each, marks=pytest.mark.slow) for each in ("processes: 1000", "disk: 7GiB"))]
)
async def test_a_members_runs_share_what_the_host_lets_live_at_once(served, limit):
    served.host_policy.write_text(f"{{isolation: container, budgets: {{run: {{{limit}}}}}}}")
    assert await as_member(most_cells_in_two_runs) == [1, 2]


async def test_a_ceiling_that_is_a_dangling_link_refuses_every_run(served):
    (ceiling := served.path / "elsewhere.yaml").write_text("isolation: container")
    served.host_policy.symlink_to(ceiling)
    async with stockade.open_run(CONTAINER):
        ceiling.unlink()
    with pytest.raises(stockade.HostError, match="leads nowhere"):
        await stockade.open_run(CONTAINER).__aenter__()
