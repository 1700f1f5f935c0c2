import random
import subprocess

import pytest

from stockade.errors import InputError
from stockade.inputs.compose.variables import Variables
from tests.compose.projects import project, with_keys


def test_interpolation_agrees_with_the_shell(monkeypatch):
    monkeypatch.setenv("FULL", "value")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)
    chance = random.Random(3)

    def text(depth):
        name, operator = chance.choice(["FULL", "EMPTY", "UNSET"]), chance.choice(["-", ":-", "+", ":+"])
        nested = f"${{{name}{operator}{text(depth - 1)}}}" if depth else "z"
        return "".join(chance.choices(["a", "/", f"${name}.", f"${{{name}}}", nested, nested], k=2))

    texts = [text(3) for _ in range(300)]
    script = "\n".join(f'echo "{each}"' for each in texts)
    expected = subprocess.run(["sh"], input=script, capture_output=True, text=True, check=True).stdout.splitlines()
    assert Variables({}, ["FULL", "EMPTY"], []).interpolate(texts) == expected


@pytest.mark.parametrize("text", ["${", "${A", "${A:-x", "${1}", "${A:}", "${A-" * 50 + "}" * 50, "${A:?needed}"])
def test_a_broken_or_required_variable_is_refused(text):
    with pytest.raises(InputError):
        Variables({}, [], []).interpolate(text)


@pytest.mark.parametrize(
    "keys",
    [
        "environment: [MODEL_API_KEY]",
        "environment: {MODEL_API_KEY: }",
        "command: 'echo ${MODEL_API_KEY}'",
        "env_file: bare.env",
        "env_file: .env",
        "build: {context: ., args: [MODEL_API_KEY]}",
    ],
)
def test_the_callers_environment_enters_only_by_the_allow_list(tmp_path, monkeypatch, keys):
    monkeypatch.setenv("MODEL_API_KEY", "not-a-real-key")
    (tmp_path / "bare.env").write_text("MODEL_API_KEY\n")
    (tmp_path / ".env").write_text("MODEL_API_KEY=not-a-real-key\n")
    (tmp_path / "Dockerfile").write_text("FROM debian\n")
    assert "not-a-real-key" in repr(with_keys(tmp_path, keys, compose={"environment": ["MODEL_API_KEY"]}))
    withheld = with_keys(tmp_path, keys)
    assert "not-a-real-key" not in repr(withheld)
    assert any("`MODEL_API_KEY` is withheld" in notice for notice in withheld.notices)


def test_an_env_file_saved_on_windows(tmp_path):
    (tmp_path / "a.env").write_bytes(b'\xef\xbb\xbfA=1\r\n\r\n# note\r\nexport B="two words"\r\nC=3\r\n')
    (service,) = with_keys(tmp_path, "env_file: [a.env], environment: [C=4]").spec.services
    assert service.environment == {"A": "1", "B": "two words", "C": "4"}


def test_sample_metadata_waits_for_a_sample_and_is_not_expanded_again(tmp_path):
    text = """
        services:
          default:
            image: ${SAMPLE_METADATA_BASE_IMAGE:-fallback}
            mem_limit: ${SAMPLE_METADATA_MEMORY}
            environment: ["NOTE=${SAMPLE_METADATA_NOTE}"]
    """
    assert project(tmp_path, text, metadata=None).per_sample == {"default"}
    loaded = project(tmp_path, text, metadata={"base image": "debian", "memory": "1g", "note": "${HOME}"})
    (service,) = loaded.spec.services
    assert (service.image, service.memory, service.environment) == ("debian", 1 << 30, {"NOTE": "${HOME}"})
    assert not loaded.per_sample


def test_a_build_argument_named_for_metadata_waits_and_so_does_whoever_uses_the_image(tmp_path):
    (tmp_path / "Dockerfile").write_text("ARG SAMPLE_METADATA_X\nFROM $SAMPLE_METADATA_X\n")
    text = """
        services:
          default: {image: myapp, environment: [SAMPLE_METADATA_X]}
          maker: {image: myapp, build: {context: ., args: [SAMPLE_METADATA_X]}}
          heir: {extends: maker, image: other, build: {args: {A: b}}}
    """
    early = project(tmp_path, text, metadata=None)
    assert (early.per_sample, early.builds) == ({"default", "maker", "heir"}, {})
    assert early.spec.services[0].environment == {}
    assert project(tmp_path, text, metadata={"x": "debian"}).builds["maker"].bases == ("debian:latest",)


def test_networks_and_volumes_wait_for_a_sample_too(tmp_path):
    text = """
        services: {default: {image: a, networks: {n: {ipv4_address: 10.5.0.7}}, volumes: [v:/v]}}
        networks:
          n:
            internal: ${SAMPLE_METADATA_OFF:-true}
            ipam: {config: [{subnet: "${SAMPLE_METADATA_NET:-10.5.0.0/24}"}]}
        volumes: {v: {driver: "${SAMPLE_METADATA_DRIVER:-local}"}}
        x-inspect_k8s_sandbox: {allow_domains: ["${SAMPLE_METADATA_SITE:-example.test}"]}
    """
    assert project(tmp_path, text, metadata=None, egress={"adopt_allow_domains": True}).notices == ()
    closed, opened = (project(tmp_path, text, metadata=given) for given in ({}, {"off": "false"}))
    assert (closed.spec.networks["n"].internal, opened.spec.networks["n"].internal) == (True, False)
    assert closed.spec.services[0].networks[0].address == "10.5.0.7"
    assert "would reach the internet" in opened.notices[0]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("include: [$SAMPLE_METADATA_X]", "`include` cannot depend on a sample"),
        ("services: {a: {image: a, x-default: $SAMPLE_METADATA_X}}", "`x-default` cannot depend on a sample"),
        ("services: {default: {image: a, imgae: $SAMPLE_METADATA_X}}", "unknown key `imgae`"),
        ("networks: $SAMPLE_METADATA_X", "'${SAMPLE_METADATA_...}'"),
    ],
)
def test_what_cannot_wait_is_refused_without_the_placeholder(tmp_path, text, said):
    with pytest.raises(InputError) as refusal:
        project(tmp_path, text, metadata=None)
    assert said in str(refusal.value)
    assert "per sample" not in str(refusal.value)
