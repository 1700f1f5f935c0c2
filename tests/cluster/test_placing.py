"""Cells spread over the nodes, wait their turn, get their images, and leave nothing."""

import json
import os
import subprocess

import anyio
import pytest
import yaml

import stockade
from stockade.client.cluster import images
from stockade.evidence.seal import public_key_path, read_public_key
from stockade.inputs.dockerfile.build import build_image
from stockade.spec.policy.policy import Policy
from stockade.wire.copies import ExportLayer
from tests.cluster.cells import a_cell_on_each_node, hears, in_thread, node_of, one_to_a_node, stockade_says, until
from tests.cluster.kubernetes import NAMESPACE, NODES
from tests.core.cells import STOCKADE, output
from tests.plan.plans import stockade as stockade_in
from tests.remote.evaluations import SCORES, evaluate, scores_of


def test_an_evaluation_spreads_over_both_nodes_and_one_verdict_reads_both_chains(cluster, tmp_path, monkeypatch):
    (policy := tmp_path / "policy.yaml").write_text(yaml.safe_dump(one_to_a_node(isolation="gvisor")))
    monkeypatch.setenv("STOCKADE_POLICY", str(policy))
    arrived = set()

    async def meet(state):
        arrived.add(state.sample_id)
        await until(lambda: len(arrived) == 2)

    log = evaluate(tmp_path, meet)
    assert scores_of(log) == SCORES
    assert {sample.metadata["stockade"]["host"] for sample in log.samples} == {n.url for n in cluster.nodes.values()}
    judged = stockade_in(tmp_path, "verdict", log.location, "--json")
    assert judged.returncode == 0, judged.stdout + judged.stderr
    keys = {read_public_key(public_key_path(node.home)) for node in cluster.nodes.values()}
    assert {(each["state"], each["key"]) for each in json.loads(judged.stdout)["evidence"]} == {
        ("whole", key) for key in keys
    }
    assert len(keys) == 2
    reported = stockade_in(tmp_path, "report", log.location)
    assert reported.returncode == 0 and "1/2" in reported.stdout.replace(" of ", "/"), reported


def test_nothing_is_left_after_the_client_is_killed(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("STOCKADE_LEASE", "10s")
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path / "t"))
    temporary.mkdir()
    words = ["exec", "--isolation", "container", "--", "sh", "-c", "echo; sleep 600"]
    with subprocess.Popen([*STOCKADE, *words], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() and any(node.leftovers() for node in cluster.nodes.values())
        assert sorted(each["kind"] for each in cluster.listed("pods,jobs", "-l=stockade/role=seat")) == ["Job", "Pod"]
        assert os.listdir(temporary)
        client.kill()
    cluster.wait_for("the end of the cell, its seat and its Job", lambda: not cluster.leftovers())
    assert not os.listdir(temporary)
    assert not [argv for node in cluster.nodes.values() for argv in node.processes().values() if "--stdio" in argv]
    assert subprocess.run(["pgrep", "-f", f"kubectl .*{temporary}"]).returncode == 1


@pytest.mark.anyio
async def test_a_cell_without_room_says_why_and_starts_once_there_is_some(cluster, capsys):
    async with stockade.open_run(one_to_a_node()) as run, run.cell(), anyio.create_task_group() as group:

        async def third():
            async with run.cell() as cell:
                started.append(node_of(cell))

        async with run.cell() as second:
            started = []
            group.start_soon(third)
            await until(hears(capsys, "is waiting for Kubernetes: 0/2 nodes are available: 2 Insufficient memory"))
            assert not started
    assert started == [node_of(second)]


@pytest.mark.anyio
async def test_a_quota_makes_a_cell_wait(cluster, capsys):
    cluster.kubectl("create", "quota", "few", "--hard=pods=3")  # two are doors
    try:
        await until(lambda: cluster.listed("quota")[0]["status"].get("used"))
        async with stockade.open_run({"isolation": "container"}) as run, anyio.create_task_group() as group:

            async def second():
                async with run.cell() as cell:
                    done.append(await output(cell, "echo in"))

            async with run.cell():
                done = []
                group.start_soon(second)
                await until(hears(capsys, "is waiting for Kubernetes: the namespace's quota: few"))
                assert not done
        assert done == ["in"]
    finally:
        cluster.kubectl("delete", "quota", "few")


@pytest.mark.anyio
async def test_an_isolation_that_no_node_can_give_is_refused_with_each_nodes_reason(cluster):
    async with stockade.open_run({"isolation": "vm", "budgets": {"memory": "256MiB"}}) as run:
        with pytest.raises(stockade.HostError, match="can take a `vm` cell") as refused:
            await run.cell().__aenter__()
    assert all(f"{name}: It cannot give `vm`." in refused.value.message for name in NODES)


@pytest.mark.anyio
async def test_a_microvm_goes_to_the_node_that_can_start_one(guest, cluster, capsys):
    able = cluster.nodes["node-b"]
    subprocess.run(["cp", "-al", guest.path / "guest", able.home.path], check=True)
    policy = {"isolation": "container", "overrides": [{"sample": "kernel", "isolation": "vm"}], "allow_emulation": True}
    policy |= {"microvm": {"boot_timeout": "10m"}, "budgets": {"memory": "256MiB"}}
    try:
        cluster.kubectl("cordon", able.name)  # so that the other is tried first
        async with stockade.open_run(policy) as run, anyio.create_task_group() as group:

            async def uncordon():
                await until(hears(capsys, "node-a is passed over. It cannot give `vm`."))
                cluster.kubectl("uncordon", able.name)

            async with run.cell() as plain:
                group.start_soon(uncordon)
                async with run.cell(sample="kernel") as cell:
                    assert (node_of(plain), node_of(cell), cell.facts["isolation"]) == ("node-a", able.name, "vm")
                    assert await output(cell, "uname -r") != os.uname().release
    finally:
        cluster.kubectl("uncordon", able.name)
        subprocess.run(["rm", "-r", able.home.path / "guest"], check=True)


@pytest.mark.anyio
async def test_a_node_with_another_host_policy_gets_no_cell(cluster, capsys):
    cluster.nodes["node-b"].home.host_policy.write_text("isolation: container\nbudgets: {processes: 64}\n")
    async with stockade.open_run(one_to_a_node()) as run, run.cell() as cell, anyio.create_task_group() as group:
        group.start_soon(run.cell().__aenter__)
        await until(hears(capsys, "node-b is passed over. Its host policy leaves the run another policy"))
        assert node_of(cell) == "node-a" and not cluster.nodes["node-b"].leftovers()
        group.cancel_scope.cancel()


@pytest.mark.anyio
async def test_an_image_is_built_once_and_a_node_gets_only_the_layers_that_it_lacks(cluster, tmp_path, monkeypatch):
    sent, begin = [], images.begin

    def noting(request, node):
        sent.extend([request.disk] if isinstance(request, ExportLayer) else [])
        return begin(request, node)

    monkeypatch.setattr(images, "begin", noting)
    base = (
        f"FROM stockade/default\nRUN : {os.urandom(8).hex()}; cat /proc/sys/kernel/random/uuid >/made; ln /made /again"
        "; ln -s made /link; chmod 4755 /made; rm -r /usr/share/doc /etc/issue; mkdir -m 700 /usr/share/doc\n"
    )
    look = "cat /made /link; stat -c %a,%h /again /usr/share/doc; ls /usr/share/doc; ls /etc/issue 2>&1; cat /more || :"
    policy = one_to_a_node(build={"isolation": "container"})
    async with stockade.open_run(policy) as run:
        for layers, dockerfile in enumerate([base, base + "RUN echo more >/more\n"], 1):
            image = await build_image(tmp_path, dockerfile, policy=Policy.model_validate(policy))
            async with run.cell(image) as one, run.cell(image) as other:
                assert node_of(one) != node_of(other)
                assert await output(one, look) == await output(other, look)
                assert one.facts["images"] == other.facts["images"]
            assert len(sent) == len(set(sent)) == layers
    builds = [
        node.name
        for node in cluster.nodes.values()
        for events in node.home.evidence.glob("*/events.jsonl")
        if str(tmp_path) in events.read_text()
    ]
    assert builds == ["node-a", "node-a"]


@pytest.mark.anyio
async def test_a_drained_node_ends_its_cell_as_a_fault_and_the_next_goes_elsewhere(cluster):
    async with stockade.open_run({"isolation": "container"}) as run:
        async with run.cell() as cell:
            assert await output(cell, "echo alive") == "alive"
            try:
                await in_thread(cluster.kubectl, "drain", node_of(cell), "--ignore-daemonsets")
                with pytest.raises(stockade.CellDiedError, match=f"Kubernetes took its seat on {node_of(cell)} away"):
                    await cell.exec(["sleep", "600"])
                async with run.cell() as after:
                    assert node_of(after) != node_of(cell)
            finally:
                cluster.kubectl("uncordon", node_of(cell))
        assert (cell.summary["died_by"], cell.summary["teardown"]["verified"]) == ("fault", True)


@pytest.mark.anyio
async def test_commands_find_a_cell_on_whichever_node_has_it(cluster, tmp_path):
    async with a_cell_on_each_node() as (_, *cells):
        status, printed = await stockade_says("ps", "--json")
        assert (status, {row["cell"] for row in json.loads(printed)["cells"]}) == (0, {cell.id for cell in cells})
        status, printed = await stockade_says("hosts", "--json")
        rows = [(row["host"], row["state"], row["cells"]) for row in json.loads(printed)["hosts"]]
        assert (status, rows) == (0, [(node.url, "ready", 1) for node in cluster.nodes.values()])
        for cell in cells:
            await cell.write_file("/which", cell.id.encode())
            shell = await in_thread(stockade_in, tmp_path, "shell", cell.id, "--", "cat", "/which")
            assert (shell.returncode, shell.stdout) == (0, cell.id), shell
        assert (await stockade_says("freeze", cells[1].id))[0] == 0
        refused = await in_thread(stockade_in, tmp_path, "thaw", cells[1].id)
        assert refused.returncode == 2 and "forbidden" in refused.stderr
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STOCKADE_HOST", f"k8s://operator/{NAMESPACE}")
            assert (await stockade_says("thaw", cells[1].id))[0] == 0
        assert await output(cells[1], "echo thawed") == "thawed"
    assert (await in_thread(stockade_in, tmp_path, "logs", cells[1].id)).returncode == 0
    assert "No node of" in (await in_thread(stockade_in, tmp_path, "logs", "0123456789ab")).stderr


@pytest.mark.parametrize("words", ["guest probe", "mirror list", "hosts clear"])
def test_what_belongs_to_one_node_is_refused_for_a_whole_cluster(cluster, tmp_path, words):
    done = stockade_in(tmp_path, *words.split())
    assert done.returncode == 2 and f"Name one as {cluster.url}:NODE" in done.stderr, done


def test_a_user_can_make_a_seat_and_nothing_stronger(cluster):
    def make(change):
        spec = cluster.listed("podtemplates")[0]["template"]["spec"]
        change(spec)
        pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "mine"}, "spec": spec})
        return cluster.kubectl("create", "--dry-run=server", "-f-", context="test", check=False, input=pod)

    def may(*words):
        return cluster.kubectl("auth", "can-i", *words, context="test", check=False).stdout.strip() == "yes"

    assert make(lambda spec: None).returncode == 0
    for change in (
        lambda spec: spec.update(volumes=[{"name": "node", "hostPath": {"path": "/"}}]),
        lambda spec: spec.update(hostPID=True),
        lambda spec: spec["containers"][0]["securityContext"].update(runAsUser=0),
    ):
        assert "violates PodSecurity" in make(change).stderr
    assert may("create", "pods", "--subresource=exec")
    assert not may("create", "pods", "--subresource=exec", f"-n={NAMESPACE}-wardens")
    assert not any(may(*words.split()) for words in ("get secrets", "get nodes", "create persistentvolumeclaims"))
    assert not any(pod["spec"]["automountServiceAccountToken"] for pod in cluster.listed("pods", "-A"))


@pytest.mark.parametrize(
    ("host", "said"),
    [("k8s://nowhere/stockade", "nowhere"), ("k8s://test/other", "chart"), (f"k8s://test/{NAMESPACE}:c", "no door")],
)
def test_a_wrong_address_is_explained(cluster, tmp_path, monkeypatch, host, said):
    monkeypatch.setenv("STOCKADE_HOST", host)
    done = stockade_in(tmp_path, "ps")
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr, done
