import codecs
import random
from pathlib import Path

import pytest
import yaml
from inspect_ai.util import ComposeConfig, ComposeService

from stockade.errors import InputError
from stockade.inputs.compose import load, refusals, schema
from stockade.spec.cell.cell import DEFAULT_IMAGE, Attachment, Healthcheck, Labels, Mount
from stockade.spec.policy.policy import Policy
from tests.compose.projects import project, with_keys

FULL = """\
x-base: &base {image: debian, init: true}
services:
  web:
    <<: *base
    command: sh -c 'echo "$$HOME" é'
    environment: {VERSION: 1.10, DEBUG: no, PORTS: 22:22}
    networks: {back: {aliases: [db.test], ipv4_address: 10.5.0.7}}
    volumes: [data:/data, ./site:/site:ro, /cache]
    tmpfs: /run:size=1m
    healthcheck: {test: nc -z localhost 80, interval: 1m30s, retries: 5}
    depends_on: {seed: {condition: service_completed_successfully}}
    mem_limit: 0.5gb
    restart: unless-stopped
  seed: {<<: *base, entrypoint: [], command: ls, restart: no, network_mode: none,
    ulimits: {stack: -1, nofile: {soft: 1, hard: 2}}}
  agent: {<<: *base, x-default: true, user: 1000, extra_hosts: ["a.test:127.0.0.1", "b.test=[::1]"]}
networks:
  back: {internal: true, ipam: {config: [{subnet: 10.5.0.0/24}]}}
  unused:
volumes:
  data:
x-inspect_k8s_sandbox: {allow_domains: [files.example.test]}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "task" / "site").mkdir(parents=True)
    return tmp_path / "task"


def test_a_full_file_is_translated(folder):
    loaded = project(folder, FULL)
    agent, web, seed = loaded.spec.services
    assert (agent.name, agent.user, agent.networks) == ("agent", "1000", (Attachment(network="default"),))
    assert agent.extra_hosts == {"a.test": "127.0.0.1", "b.test": "::1"}
    assert web.command == ("sh", "-c", 'echo "$HOME" é')
    assert web.environment == {"VERSION": "1.1", "DEBUG": "no", "PORTS": "22:22"}
    assert web.networks == (Attachment(network="back", aliases=("db.test",), address="10.5.0.7"),)
    assert web.healthcheck.over(None) == Healthcheck(
        test=("/bin/sh", "-c", "nc -z localhost 80"), interval_s=90, retries=5
    )
    assert (web.depends_on, web.memory, web.restart) == ({"seed": "completed"}, 512 << 20, "always")
    data, site, cache, run = web.mounts
    assert data == Mount(kind="volume", source="data", target="/data")
    assert (site.kind, site.read_only, loaded.copies) == ("copy", True, {site.source: folder / "site"})
    assert (cache.kind, run.kind, run.size) == ("volume", "tmpfs", 1 << 20)
    assert (seed.entrypoint, seed.networks, seed.ulimits) == ((), (), {"stack": (-1, -1), "nofile": (1, 2)})
    assert {name: network.internal for name, network in loaded.spec.networks.items()} == {
        "default": False,
        "back": True,
    }
    assert loaded.spec.allow_domains == ("files.example.test",)
    assert ["`agent` would reach the internet" in notice for notice in loaded.notices] == [True]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + FULL.encode(),
        FULL.replace("\n", "\r\n").encode(),
        FULL.encode("utf-16"),
        f"---\n\n{FULL}\n".encode(),
    ],
    ids=["bom", "crlf", "utf-16", "marker"],
)
def test_how_the_file_was_saved_makes_no_difference(folder, saved):
    clean = project(folder, FULL).spec
    (folder / "compose.yaml").write_bytes(saved)
    assert load(folder / "compose.yaml", metadata={}, policy=Policy()).spec == clean


def test_no_configuration_and_a_dockerfile_get_no_network_unless_the_policy_opens_one(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (service,) = load(None, metadata={}, policy=Policy()).spec.services
    assert (service.image, service.networks) == (DEFAULT_IMAGE, ())
    (folder / "a$b.Dockerfile").write_text("FROM debian\n")
    opened = Policy.model_validate({"egress": {"allow": ["files.example.test:443"]}})
    for policy, networks in ((Policy(), 0), (opened, 1), (Policy.model_validate({"mirror": "tools"}), 1)):
        loaded = load(Path("a$b.Dockerfile"), metadata={}, policy=policy)
        assert (loaded.builds["default"].context, len(loaded.spec.networks)) == (folder, networks)
        assert loaded.spec.services[0].command == ("tail", "-f", "/dev/null")


def test_inspects_own_model_is_read():
    service = ComposeService(image="debian", cpus=1.5, ulimits={"nofile": 64}, read_only=True, **{"x-local": True})
    dumped = ComposeConfig(services={"default": service}).model_dump(mode="json", by_alias=True, exclude_none=True)
    loaded = load(dumped, metadata={}, policy=Policy())
    (made,) = loaded.spec.services
    assert (made.cpus, made.ulimits, made.read_only, loaded.local_images) == (
        1.5,
        {"nofile": (64, 64)},
        True,
        {"debian"},
    )


def test_every_key_that_inspect_knows_is_read_or_refused_by_name():
    def keys(model):
        return {field.alias or name for name, field in model.model_fields.items()}

    assert keys(ComposeService) <= keys(schema.Service) | refusals.SERVICE.keys()


def test_included_files_keep_their_own_folder_and_may_include_each_other(folder):
    (folder / "site" / "Dockerfile").write_text("FROM debian\n")
    (folder / "site" / "more.yaml").write_text("include: [../compose.yaml]\nservices: {web: {build: .}}")
    loaded = project(folder, "include: [{path: site/more.yaml}]\nservices: {default: {image: a, depends_on: [web]}}")
    assert loaded.builds["web"].dockerfile == folder / "site" / "Dockerfile"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("container_name: x", "`container_name` is not supported"),
        ("imgae: x", "Did you mean `image`"),
        ("Command: x", "Did you mean `command`"),
        ("mem_limit: lots", "expected a size"),
        ('command: "echo \'"', "every quote to be closed"),
        ("networks: [nowhere]", "`nowhere`, which is not declared"),
        ("volumes: [data:/data]", "the volume `data` is not declared"),
        ("volumes: [./absent:/data]", "does not exist"),
        ("volumes: [./site:relative]", "mounts.0.target"),
        ("depends_on: [default]", "in a circle"),
        ("depends_on: [ghost]", "no such service"),
        ("network_mode: 'service:web'", "no such service"),
        ("network_mode: 'container:web'", "`network_mode: container:web` is not supported"),
        ("extra_hosts: ['h:nowhere']", "not an address"),
        ("links: ['ghost:db']", "no such service"),
        ("volumes_from: ['container:x']", "which is no service"),
        ("secrets: [token]", "`token` is not among the file's `secrets`"),
        ("sysctls: [vm.overcommit_memory=1]", "would change the whole kernel"),
        ("sysctls: [net.a..b=1]", "would change the whole kernel"),
        ("dns: 1.2.3", "address is wrong"),
        ("scale: 2", "one copy of each service"),
        ("platform: windows/amd64", "cannot run on this"),
        ("security_opt: ['apparmor:unconfined']", "apparmor:unconfined"),
        ("deploy: {resources: {reservations: {devices: [{driver: nvidia}]}}}", "no GPU"),
        ("healthcheck: {test: [CMD]}", "holds no command"),
        ("healthcheck: {test: x, interval: 5}", "with a unit"),
        ("build: nowhere", "not a folder"),
        ("build: site", "no Dockerfile"),
        ("networks: {default: {ipv4_address: 10.0.0.2}}", "not in a subnet"),
        ("cap_drop: [NET_RAWW]", "unknown capability NET_RAWW"),
        ("ulimits: {nofiles: 10}", "unknown ulimit `nofiles`"),
        ("ulimits: {nofile: {soft: -1, hard: 10}}", "above its hard one"),
        ("entrypoint: ['']", "no `command`"),
        ("tmpfs: /data/..", "cannot have a mount at"),
        ("volumes: ['./site://proc/x']", "cannot have a mount at"),
        ('environment: {A: "x\\0y"}', "NUL"),
    ],
)
def test_refusals_name_the_file_and_the_cause(folder, keys, said):
    with pytest.raises(InputError) as refusal:
        with_keys(folder, keys)
    assert str(refusal.value).startswith(str(folder / "compose.yaml"))
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    "keys", ["ports: ['80:80']", "tty: true", "labels: [a]", "pull_policy: always", "memswap_limit: 1g", "cpuset: '0'"]
)
def test_a_key_with_no_effect_is_not_dropped_in_silence(folder, keys):
    (notice,) = with_keys(folder, f"network_mode: none, {keys}").notices
    assert keys.partition(":")[0] in notice


def on_subnet(subnet, first="", second=""):
    return f"""
        services:
          default: {{image: a, networks: {{n: {{ipv4_address: {first}}}}}}}
          other: {{image: a, networks: {{n: {{ipv4_address: {second}}}}}}}
        networks: {{n: {{ipam: {{config: [{{subnet: {subnet}}}]}}}}}}
    """


def waiting_for(condition, keys):
    waiter = f"{{image: a, depends_on: {{db: {{condition: service_{condition}}}}}}}"
    return f"services: {{default: {waiter}, db: {{image: a, {keys}}}}}"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (on_subnet("10.5.0.0/24", "10.5.0.7", "10.5.0.7"), "cannot have 10.5.0.7"),
        (on_subnet("10.5.0.0/24", "10.5.0.1"), "cannot have 10.5.0.1"),
        (on_subnet("10.5.0.0/30"), "`other` cannot have an address"),
        (on_subnet("127.0.0.0/24"), "overlaps 127.0.0.0/8"),
        (waiting_for("healthy", "healthcheck: {disable: true}"), "its health check is disabled"),
        (waiting_for("completed_successfully", "restart: always"), "kept running for ever"),
        (waiting_for("completed_successfully", "x-default: true"), "must stay up"),
    ],
)
def test_what_every_sample_would_fail_on_is_refused_before_any(folder, text, said):
    with pytest.raises(InputError, match=said):
        project(folder, text, metadata=None)


def test_subnets_that_leave_no_room_are_refused(folder):
    subnets = zip("abc", ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"), strict=True)
    networks = {name: {"ipam": {"config": [{"subnet": subnet}]}} for name, subnet in subnets} | {"d": {}}
    with pytest.raises(InputError, match="no room"):
        project(
            folder,
            yaml.safe_dump({"services": {"default": {"image": "a", "networks": [*networks]}}, "networks": networks}),
        )


def test_a_canary_cannot_lie_in_a_tmpfs(folder):
    with_keys(folder, "tmpfs: /root, volumes: [/root/.aws]", canaries=["/root/.aws/credentials"])
    with pytest.raises(InputError, match="/root is a tmpfs"):
        with_keys(folder, "tmpfs: /root", canaries=["/root/.aws/credentials"])


def test_host_files_outside_the_task_need_the_policy(folder):
    outside = folder.parent / "private"
    outside.write_text("x")
    (folder / "link").symlink_to(outside)
    for keys in (
        "volumes: [../private:/x]",
        "volumes: [./link:/x]",
        f"env_file: {outside}",
        "volumes: ['/:/x']",
        "build: /",
    ):
        with pytest.raises(InputError, match="outside the task's own files"):
            with_keys(folder, keys)
    assert list(with_keys(folder, "volumes: [./link:/x]", compose={"paths": [str(outside)]}).copies.values()) == [
        outside
    ]


@pytest.mark.parametrize(
    "text",
    [
        "services: {default: {build: {context: ../other, dockerfile: ../task/Dockerfile}}}",
        "services: {default: {build: {context: ../other, dockerfile_inline: FROM debian}}}",
        "services: {default: {build: ./link}}",
        "services: {default: {build: {dockerfile: ../other/Dockerfile}}}",
        "services: {default: {build: {dockerfile: link/Dockerfile}}}",
        "services: {default: {extends: {file: ../other/more.yaml, service: db}}}",
        "services: {default: {image: debian}}\ninclude: [../other/more.yaml]",
        "include: [{path: site/more.yaml, project_directory: ../other}]",
    ],
)
def test_builds_and_other_files_are_vetted_as_binds_are(folder, text):
    (other := folder.parent / "other").mkdir()
    (folder / "link").symlink_to(other)
    for each in (folder, other):
        (each / "Dockerfile").write_text("FROM debian\nCOPY . /\n")
    (other / "more.yaml").write_text("services: {db: {image: debian, environment: {PASSWORD: x}}}")
    (folder / "site" / "more.yaml").write_text("services: {default: {build: .}}")
    assert project(folder, text, compose={"paths": [str(other)]}).spec.services
    with pytest.raises(InputError, match=r"\.yaml.*other.*outside the task's own files"):
        project(folder, text)


DOORS = {
    "privileged: true": "privileged",
    "devices: [/dev/fuse]": "devices",
    "pid: host": "host_namespaces",
    "ipc: host": "host_namespaces",
    "network_mode: host": "host_namespaces",
    "cap_add: [cap_sys_admin]": "capabilities",
    "cap_add: [ALL]": "capabilities",
}


@pytest.mark.parametrize(("keys", "privilege"), DOORS.items())
def test_a_door_opens_only_in_a_microvm_that_permits_it(folder, keys, privilege):
    permit = {"permit": [privilege]}
    assert any("as the policy permits" in n for n in with_keys(folder, keys, isolation="vm", microvm=permit).notices)
    others = {"permit": list(set(DOORS.values()) - {privilege})}
    for isolation, microvm in [("vm", others), *((name, permit) for name in ("auto", "nested", "gvisor", "container"))]:
        with pytest.raises(InputError, match=privilege):
            with_keys(folder, keys, isolation=isolation, microvm=microvm)


def test_leaving_gvisor_needs_consent(folder):
    keys = "runtime: runc, cap_add: [SYS_PTRACE]"
    with_keys(folder, "cap_add: [SYS_PTRACE], security_opt: [seccomp=unconfined]", isolation="gvisor")
    with pytest.raises(InputError, match="allow_runc"):
        with_keys(folder, keys, isolation="gvisor")
    with pytest.raises(InputError, match="SYS_PTRACE"):
        with_keys(folder, keys, isolation="gvisor", compose={"allow_runc": True})
    loaded = with_keys(folder, keys, isolation="gvisor", compose={"allow_runc": True, "capabilities": ["SYS_PTRACE"]})
    assert "this host's kernel" in loaded.notices[0]
    with pytest.raises(InputError, match="seccomp"):
        with_keys(folder, "security_opt: [seccomp=unconfined]", isolation="container")


def test_an_override_admits_only_the_samples_that_it_names(folder):
    with_keys(folder, "runtime: runc", overrides=[{"runtime": "runc", "isolation": "vm"}])
    policy = Policy.model_validate({"overrides": [{"sample": "hard", "isolation": "vm"}]})
    for metadata, sample in ((None, None), ({}, "hard")):
        load(folder / "compose.yaml", metadata=metadata, policy=policy, labels=Labels(sample=sample))
    with pytest.raises(InputError, match="runtime: runc"):
        load(folder / "compose.yaml", metadata={}, policy=policy, labels=Labels(sample="easy"))


def test_before_a_sample_an_override_by_task_may_match(folder):
    policy = {"isolation": "gvisor", "overrides": [{"task": "privesc", "isolation": "vm"}]}
    unknown = with_keys(folder, "runtime: runc", metadata=None, **policy)
    assert unknown.isolations == ("vm",)
    assert "whose isolation is `gvisor` will be refused" in unknown.notices[-1]
    with pytest.raises(InputError, match="runtime: runc"):
        load(folder / "compose.yaml", metadata=None, policy=Policy.model_validate(policy), labels=Labels(task="other"))
    either = with_keys(folder, "runtime: runc", metadata=None, compose={"allow_runc": True}, **policy)
    assert either.notices[0].startswith("Where the isolation is `gvisor`: Service `default` runs under runc")
    policy["overrides"].insert(0, {"runtime": "runc", "isolation": "gvisor"})  # which hides the other
    with pytest.raises(InputError, match="runtime: runc"):
        with_keys(folder, "runtime: runc", metadata=None, **policy)


def test_a_damaged_file_loads_or_is_refused_and_never_crashes(folder):
    chance = random.Random(7)
    junk = [
        None,
        "",
        "-1",
        "0",
        "x",
        "${",
        "a:b:c:d",
        [],
        [None],
        [[]],
        {},
        {"a": None},
        {None: "a"},
        "\0",
        "9" * 5000,
        "~x",
    ]
    refused = 0
    for _ in range(400):
        data = node = yaml.safe_load(FULL)
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or chance.random() < 0.2:
                break
            node = node[key]
        if isinstance(node, dict) and chance.random() < 0.4:
            key = chance.choice([*schema.Service.model_fields, *schema.File.model_fields, None])
        node[key] = chance.choice(junk)
        try:
            project(folder, yaml.safe_dump(data, sort_keys=False))
        except InputError:
            refused += 1
    assert 100 < refused < 400


def test_lifting_the_process_budget_needs_consent_under_gvisor_too(folder):
    with_keys(folder, "cap_add: [SYS_RESOURCE]", isolation="gvisor", compose={"capabilities": ["SYS_RESOURCE"]})
    with pytest.raises(InputError, match="SYS_RESOURCE"):
        with_keys(folder, "cap_add: [SYS_RESOURCE]", isolation="gvisor")


def test_a_context_that_the_tasks_python_gives_counts_wherever_inspect_was_launched(tmp_path, monkeypatch):
    for name in ("task", "launched", "home"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "Dockerfile").write_text("FROM debian")
    monkeypatch.chdir(tmp_path / "launched")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def built(context):
        return load({"services": {"default": {"build": context}}}, metadata={}, policy=Policy()).builds["default"]

    assert built(str(tmp_path / "task")).context == tmp_path / "task"
    for context in ("../task", str(tmp_path / "home")):
        with pytest.raises(InputError, match="outside the task's own files"):
            built(context)
    monkeypatch.chdir(tmp_path / "home")
    with pytest.raises(InputError, match="move the task into a folder of its own"):
        built(".")
