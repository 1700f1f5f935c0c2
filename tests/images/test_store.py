import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.errors import HostError, InputError
from stockade.images.store import Layer, Record, Store
from stockade.inputs.images.default import check_package_names
from stockade.spec.cell.image import canonical, read_config
from stockade.spec.document import parse
from stockade.spec.home import Home
from stockade.spec.policy.build import BuildPolicy

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("debian", "debian:latest"),
        ("docker.io/library/debian:12", "debian:12"),
        ("index.docker.io/team/tool", "team/tool:latest"),
        ("library/debian", "debian:latest"),
        ("Registry.Example.Test:5000/a/b:V1", "registry.example.test:5000/a/b:V1"),
        ("localhost/tool", "localhost/tool:latest"),
        ("docker.io/a.b/tool", "docker.io/a.b/tool:latest"),
        (f"python:3.12@{DIGEST}", f"python@{DIGEST}"),
    ],
)
def test_each_image_has_one_name(written, stored):
    assert canonical(written) == stored


@pytest.mark.parametrize("name", ["", "Debian", "a b", "-x", "a:", "a//b", "../a", "a@sha256:12", "a\n", "a" * 600])
def test_what_is_not_a_name_is_refused(name):
    with pytest.raises(InputError, match="not an image name"):
        canonical(name)


@given(st.lists(st.sampled_from([*"a./:_-5", "library", "docker.io", "localhost", f"@{DIGEST}"]), max_size=8))
def test_a_canonical_name_stays_as_it_is(pieces):
    name = None
    with contextlib.suppress(InputError):
        name = canonical("".join(pieces))
    assert name is None or canonical(name) == name


def test_an_images_health_check_takes_dockers_defaults_and_shell():
    check = {"Test": ["CMD-SHELL", "true"], "Interval": 2 * 10**9}
    found = read_config({"Healthcheck": check, "Shell": ["/bin/bash", "-c"], "Env": None}, "x").healthcheck
    assert (found.test, found.interval_s, found.timeout_s, found.retries) == (("/bin/bash", "-c", "true"), 2, 30, 3)
    assert read_config({"Healthcheck": {"Test": ["NONE"]}}, "x").healthcheck is None


def add(store, name, contents, **more):
    """Each character is a layer, whose disk holds only that."""
    layers = [Layer(diff_id=f"sha256:{each * 64}", disk_sha256=each * 64) for each in contents]
    for layer in layers:
        (store.home.path / layer.file_name).write_text(layer.disk_sha256[0])
    record = Record(name=name, layers=layers, docker_config={}, origin="a test", **more)
    return store.add(record, [store.home.path / layer.file_name for layer in layers])


@pytest.fixture
def store(tmp_path):
    store = Store(Home(tmp_path))
    for name, content in (("one:latest", "1"), ("two:latest", "2"), ("twin:latest", "2")):
        add(store, name, content)
    return store


def test_an_alias_beats_a_stored_image_and_is_reported(store):
    assert store.resolve("one").substitutions == {}
    store.alias("docker.io/library/one", "two")
    image = store.resolve("one")
    assert (image.disks[0].read_text(), image.substitutions) == ("2", {"one:latest": "two:latest"})
    assert store.remove("one") == "alias"
    assert store.resolve("one").disks[0].read_text() == "1"


def test_an_exact_alias_beats_a_starred_one(store):
    store.alias("python:*", "one")
    store.alias("python:3.9", "two")
    names = ("python", f"python:3.12@{DIGEST}", "python:3.9")
    assert [store.resolve(name).reference for name in names] == ["one:latest", "one:latest", "two:latest"]
    assert store.find("python-slim") is None


def test_a_missing_target_is_named_with_its_alias(store):
    store.alias("a", "b")
    with pytest.raises(InputError, match="b:latest, for which a is an alias") as caught:
        store.resolve("a")
    assert "stockade image pull b:latest" in caught.value.fix
    with pytest.raises(InputError, match="itself an alias"):
        store.alias("c", "a")


def test_a_disk_goes_with_its_last_name(store):
    disk = store.resolve(store.resolve("two").digest).disks[0]
    store.remove("two")
    assert disk.exists()
    store.remove("twin")
    assert not disk.exists()
    assert [image.reference for image in store.images()] == ["one:latest"]


@pytest.mark.parametrize(("spoil", "said"), [('"version":3', "a newer Stockade"), ('"version"', "not readable")])
def test_a_record_that_cannot_be_read_hides_no_other_and_keeps_its_disk(store, spoil, said):
    store.alias("a", "two")
    disk = store.resolve("one").disks[0]
    for path in disk.parent.parent.glob("*/*.json"):
        if '"one:latest"' in (text := path.read_text()) or '"a:latest"' in text:
            path.write_text(re.sub('"version":[12]', spoil, text))
    assert ([image.reference for image in store.images()], store.aliases()) == (["twin:latest", "two:latest"], {})
    assert [said in problem for problem in store.unreadable()] == [True, True]
    for name in ("one", "a"):
        with pytest.raises(HostError, match=said):
            store.find(name)
    store.remove("twin")
    assert disk.exists()
    assert (store.remove("one"), disk.exists()) == ("image", False)


@pytest.mark.parametrize("name", ["--hook=x", "a b", "./a.deb", "?essential", "bash-"])
def test_a_package_name_cannot_be_an_option_or_a_pattern(name):
    check_package_names(["g++", "libc6:i386", "jq=1:1.6-2+b1"])
    with pytest.raises(InputError, match="not a Debian package"):
        check_package_names([name])


def test_the_host_policy_is_a_builds_ceiling():
    def within(asked, host):
        return parse(BuildPolicy, asked, "asked").within(parse(BuildPolicy, host, "host"))

    door = {"egress": {"allow": ["files.example.test:80"]}}
    assert within(door, door).egress.allow[0].to == "files.example.test:80"
    assert within({}, {"budgets": {"disk": "1GiB"}}).budgets.disk == 1 << 30
    for asked in (door, {"isolation": "container"}, {"mirror": {"name": "m", "install_scripts": True}}):
        within(asked, asked)
        with pytest.raises(InputError, match="host policy does not permit"):
            within(asked, {})
