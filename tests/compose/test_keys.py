"""Keys whose meaning takes more than copying a value. Each expected value is what Docker Compose 2.26 gave."""

import json

import pytest

from stockade.errors import InputError
from stockade.spec.cell.cell import Healthcheck, TextFile
from stockade.spec.cell.image import ImageConfig
from tests.compose.projects import project, with_keys

SCALARS = {
    "0755": "493", "0o17": "15", "0x1F": "31", "1_000": "1000", "+5": "5", "089": "89", "1.10": "1.1", "1.0": "1",
    "1e3": "1000", ".5": "0.5", "1234567.0": "1.234567e+06", "0.00001": "1e-05", "True": "true", "no": "no",
    "12:30": "12:30", "'0755'": "0755", "1.2.3": "1.2.3",
}  # fmt: skip
ENV_FILE = r"""
HOST=db
URL=postgres://${HOST}/app
LITERAL='$HOST'
QUOTED="$HOST \$HOST"
PRICE=5$$
export FALLBACK=${NOTHING:-${HOST}2}
"""


def only(loaded):
    return loaded.spec.services[0]


def test_a_bare_number_is_read_as_compose_reads_it(tmp_path):
    lines = "".join(f"\n      V{number}: {written}" for number, written in enumerate(SCALARS))
    loaded = project(tmp_path, f"services:\n  default:\n    image: a\n    environment:{lines}")
    assert list(only(loaded).environment.values()) == list(SCALARS.values())


def test_an_env_file_may_name_earlier_values(tmp_path):
    (tmp_path / "a.env").write_text(ENV_FILE)
    (tmp_path / "b.env").write_text("AGAIN=$URL")
    (tmp_path / "c.env").write_text("# note\nRAW='$URL' # kept")
    assert only(with_keys(tmp_path, "env_file: [a.env, b.env, {path: c.env, format: raw}]")).environment == {
        "HOST": "db",
        "URL": "postgres://db/app",
        "LITERAL": "$HOST",
        "QUOTED": "db $HOST",
        "PRICE": "5$",
        "FALLBACK": "db2",
        "AGAIN": "postgres://db/app",
        "RAW": "'$URL' # kept",
    }


@pytest.mark.parametrize("lines", ["COPY=${MODEL_KEY}", "MODEL_KEY=sesame\nCOPY=${MODEL_KEY}"])
def test_an_env_file_cannot_name_the_callers_secret(tmp_path, monkeypatch, lines):
    monkeypatch.setenv("MODEL_KEY", "sesame")
    (tmp_path / "a.env").write_text(lines)
    assert only(with_keys(tmp_path, "env_file: a.env", compose={"environment": ["MODEL_KEY"]})).environment["COPY"]
    assert only(with_keys(tmp_path, "env_file: a.env")).environment == {"COPY": ""}


def test_an_env_file_that_doubles_itself_is_refused(tmp_path):
    (tmp_path / "a.env").write_text("A=x\n" + "A=$A$A\n" * 100)
    with pytest.raises(InputError, match=r"a\.env, line \d+: .* more than"):
        with_keys(tmp_path, "env_file: a.env")


def test_what_a_health_check_leaves_out_is_the_images(tmp_path):
    image = Healthcheck(test=("probe",), interval_s=7, retries=9)
    timing = only(with_keys(tmp_path, "healthcheck: {interval: 1s}")).healthcheck
    assert (timing.over(image), timing.over(None)) == (Healthcheck(test=("probe",), interval_s=1, retries=9), None)
    command = only(with_keys(tmp_path, "healthcheck: {test: [CMD, own]}")).healthcheck
    assert command.over(image) == Healthcheck(test=("own",), interval_s=7, retries=9)


def test_a_secret_from_the_callers_environment_needs_the_policy(tmp_path, monkeypatch):
    monkeypatch.setenv("PIN", "1234")
    text = """
        services: {default: {image: a, secrets: [{source: pin, uid: "7", mode: 0440}]}}
        secrets: {pin: {environment: PIN}}
    """
    granted = only(project(tmp_path, text, compose={"environment": ["PIN"]}))
    assert granted.text_files == (TextFile(path="/run/secrets/pin", text="1234", uid=7, mode=0o440),)
    with pytest.raises(InputError, match=r"compose\.environment"):
        project(tmp_path, text)


def test_a_secrets_file_is_vetted_as_a_bind_is(tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "private").write_text("x")
    text = "services: {default: {image: a, secrets: [s]}}\nsecrets: {s: {file: ../private}}"
    assert project(tmp_path / "task", text, compose={"paths": [str(tmp_path)]}).copies
    with pytest.raises(InputError, match="outside the task's own files"):
        project(tmp_path / "task", text)


def test_what_docker_shares_with_the_host_becomes_the_cells_own_with_a_notice(tmp_path):
    text = """
        services:
          default: {image: a, networks: [n], volumes: [v:/v], extra_hosts: [the.host:host-gateway], dns: 192.0.2.1}
        networks: {n: {external: true}}
        volumes: {v: {external: {name: other}}}
    """
    loaded = project(tmp_path, text)
    assert only(loaded).extra_hosts == {}
    for said in ("network `n` is `external`", "volume `v` is `external`", "`the.host` leads to", "of 192.0.2.1"):
        assert any(said in notice for notice in loaded.notices), said


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("volumes_from: [other]", "not each other's locks"),
        ("sysctls: {net.ipv4.ip_forward: 1}", "ignores the `sysctls`"),
    ],
)
def test_what_gvisor_does_otherwise_is_said_before_the_run(tmp_path, keys, said):
    text = f"services: {{default: {{image: a, {keys}}}, other: {{image: a, volumes: [v:/v]}}}}\nvolumes: {{v: }}"
    assert any(said in notice for notice in project(tmp_path, text, isolation="nested").notices)
    assert not any("gVisor" in notice for notice in project(tmp_path, text, isolation="vm").notices)


def test_a_shared_network_stack_is_refused_under_gvisor_with_the_fix(tmp_path):
    text = "services: {default: {image: a, network_mode: 'service:other'}, other: {image: a}}"
    assert only(project(tmp_path, text, isolation="vm")).network_of == "other"
    with pytest.raises(InputError, match="isolation: vm"):
        project(tmp_path, text, isolation="gvisor")


def test_older_ways_to_say_a_limit_or_a_restart_are_read(tmp_path):
    keys = "cpu_quota: 50000, deploy: {replicas: 1, restart_policy: {condition: on-failure, max_attempts: 2}}"
    service = only(with_keys(tmp_path, keys))
    assert (service.cpus, service.restart, service.max_restarts) == (0.5, "on-failure", 2)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("sleep infinity; echo x", ["sleep", "infinity"]),
        ("nginx && tail -f x", ["nginx"]),
        ("python app.py > /log 2>&1", ["python", "app.py"]),
        ("python app.py 2>/log", ["python", "app.py"]),
        ("echo a1>b", ["echo", "a1"]),
        ("echo a|b", ["echo", "a"]),
        ("""sh -c 'a; b' "c | d" e\\&f""", ["sh", "-c", "a; b", "c | d", "e&f"]),
        (r"""sh -c "b\.c \"q\" \\" 'p\nq' a#b""", ["sh", "-c", 'b.c "q" \\', r"p\nq", "a#b"]),
        ('sh -c "one \\\n  two"\nthree', ["sh", "-c", "one \n  two", "three"]),
        ("echo `a b` $$(c d) '' \"\" e", ["echo", "`a b`", "$(c d)", "", "", "e"]),
    ],
)
def test_a_command_is_split_as_compose_splits_it(tmp_path, written, words):
    assert list(only(with_keys(tmp_path, f"command: {json.dumps(written)}")).command) == words


@pytest.mark.parametrize(
    ("keys", "arguments"),
    [
        ("command: []", ["entry", "run"]),
        ("entrypoint: []", ["run"]),
        ("entrypoint: ''", ["run"]),
        ("entrypoint: [''], command: own", ["own"]),
        ("entrypoint: own", ["own"]),
    ],
)
def test_an_empty_command_or_entry_point_leaves_what_docker_leaves(tmp_path, keys, arguments):
    image = ImageConfig(entrypoint=("entry",), command=("run",))
    assert image.arguments(only(with_keys(tmp_path, keys))) == arguments


def test_an_env_files_backslashes_and_a_bare_name_over_it(tmp_path):
    (tmp_path / "a.env").write_text("\n".join(["A=one", r'B="\$A \\$A"', r"C='a\'b\\c'", "DROPPED=1"]))
    loaded = with_keys(tmp_path, "env_file: a.env, environment: [DROPPED]")
    assert only(loaded).environment == {"A": "one", "B": r"$A \one", "C": r"a'b\\c"}


def test_binds_that_overlap_on_the_host_are_said_to_be_apart(tmp_path):
    (tmp_path / "site/uploads").mkdir(parents=True)
    text = (
        "services: {default: {image: a, volumes: ['./site/uploads:/out%s']}, web: {image: a, volumes: [./site:/w:ro]}}"
    )
    said = "`uploads` and `site` are separate copies"
    assert [any(said in each for each in project(tmp_path, text % mode).notices) for mode in ("", ":ro")] == [
        True,
        False,
    ]
