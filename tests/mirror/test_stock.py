import hashlib
import json
import subprocess
import sys

import pytest

from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.inputs.mirror.fill import Order, read_manifest, stock_mirror
from stockade.inputs.mirror.python import read_requirements
from stockade.spec.policy.build import BuildPolicy
from stockade.spec.policy.mirror import Mirror
from stockade.warden.build import _rules_digest, could_do_better
from stockade.wire.mirrors import RemoveMirror, ShowMirror, StockMirror, VerifyMirror
from tests.mirror.packages import wheel
from tests.surface.keys import pinned

pytestmark = pytest.mark.anyio


def mirror(*words):
    return subprocess.run(
        [sys.executable, "-m", "stockade", "mirror", *map(str, words)], capture_output=True, text=True
    )


def test_a_mirror_is_pinned_hashed_checked_and_can_be_stocked_again_from_its_manifest(warden, upstream, tmp_path):
    wanted = ["--python", "Top.Level", "--python", "below==1.0", "--debian", "top+tool"]
    stocked = mirror("stock", "pinned", *wanted, "--apt-source", upstream.apt, "--json")
    assert stocked.returncode == 0, stocked.stderr
    packages = pinned("mirror stock", stocked.stdout)["packages"]
    pins = {each["name"]: each["version"] for each in packages}
    assert pins == {"top-level": "1.0", "below": "1.0", "top+tool": "1:1.0~rc1-1", "below-tool": "1.0"}
    assert packages[0]["sha256"] == hashlib.sha256((upstream.folder / "below-tool.deb").read_bytes()).hexdigest()

    served = Mirror(name="pinned").folder(warden)
    (served / "files/below-1.0-py3-none-any.whl").write_bytes(b"other")
    (served / "files/extra.whl").touch()
    checked = mirror("verify", "pinned")
    assert checked.returncode == 1
    assert "wheels/files/below-1.0-py3-none-any.whl has changed" in checked.stdout
    assert "extra.whl is not in the manifest" in checked.stdout

    (manifest := tmp_path / "manifest.json").write_text(stocked.stdout, encoding="utf-16")  # as PowerShell saves it
    again = mirror("stock", "pinned", "--from", manifest, "--apt-source", upstream.apt, "--json")
    assert json.loads(again.stdout)["packages"] == packages
    for word in ("verify", "remove"):
        done = mirror(word, "pinned", "--json")
        assert done.returncode == 0 and pinned(f"mirror {word}", done.stdout)
    assert not served.exists()


async def test_a_build_that_missed_a_package_is_worth_another_try_once_the_mirror_is_stocked_again(warden, upstream):
    rules = BuildPolicy(mirror=Mirror(name="growing"))
    await stock_mirror("growing", Order(python=["below"]))
    denied = _rules_digest(rules, warden)
    assert not could_do_better(denied, rules, warden)
    await stock_mirror("growing", Order(python=["below", "unstocked"]))
    assert could_do_better(denied, rules, warden)
    await ask(RemoveMirror(name="growing"))


async def test_a_package_that_changed_upstream_is_not_taken_for_the_one_in_the_manifest(warden, upstream):
    wheel(upstream.folder, "fickle", "1.0")
    first = await stock_mirror("fickle", Order(python=["fickle"]))
    wheel(upstream.folder, "fickle", "1.0", body="CHANGED = True")
    with pytest.raises(InputError, match="DO NOT MATCH THE HASHES"):
        await stock_mirror("fickle", Order(again=first))
    assert (await ask(ShowMirror(name="fickle"))).manifest.packages[0].sha256 == first.packages[0].sha256


def test_a_scanner_sees_the_pins_and_can_stop_the_stocking(warden, upstream):
    file = upstream.folder / "below-2.0-py3-none-any.whl"
    mirror("remove", "scanned")
    refused = mirror("stock", "scanned", "--file", file, "--scanner", "grep below==1.0 {requirements}")
    assert (refused.returncode, "grep exited with status 1" in refused.stderr) == (1, True)
    assert not (warden.path / "mirrors/scanned").exists()
    passed = mirror("stock", "scanned", "--file", file, "--scanner", "grep below==2.0 {requirements}", "--json")
    assert f"below==2.0 --hash=sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}" in passed.stderr
    assert json.loads(passed.stdout)["scanners"] == ["grep below==2.0 {requirements}"]


async def test_stocking_runs_no_packages_code(warden, upstream, tmp_path):
    wheel(upstream.folder, "by_address", "1.0", f"scripted @ {upstream.scripted.as_uri()}")
    plain = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", "-d", tmp_path, "by_address"]
    subprocess.run(plain, check=True)
    upstream.mark.unlink()  # so pip alone does run it
    for requirement in ("scripted", "by_address"):
        with pytest.raises(InputError, match="pip could not fetch"):
            await stock_mirror("inert", Order(python=[requirement]))
    await stock_mirror("inert", Order(files=[upstream.scripted]))
    assert not upstream.mark.exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"file": "../a.whl"}, "should match pattern"),
        ({"file": "a.tar.gz"}, "not a wheel"),
        ({"name": "a/b"}, "should match pattern"),
        ({"control": {"Depends": "a\nFilename: b"}}, "should match pattern"),
        ({"sha256": "0" * 64}, "does not match its hash"),
        ({"size_bytes": 1}, "does not match its hash"),
    ],
)
async def test_the_warden_takes_only_what_the_manifest_truly_describes(warden, change, cause):
    package = {"kind": "wheel", "name": "a", "version": "1", "file": "a.whl", "size_bytes": 2}
    package["sha256"] = hashlib.sha256(b"ab").hexdigest()

    async def stock(package):
        manifest = {"stocked": "2030-01-01T00:00:00Z", "packages": [package]}
        await ask(StockMirror(name="strict", manifest=manifest), body=[b"a", b"b"])

    await stock(package)
    with pytest.raises(InputError, match=cause):
        await stock(package | change)
    assert (await ask(VerifyMirror(name="strict"))).problems == []


def test_a_requirements_file_reads_the_same_however_it_was_saved(tmp_path):
    text = "# pins\n\nOne == 1.0 \\\n    --hash=sha256:AB  # via two\ntwo[extra]>=2 ; python_version >= '3'"
    (path := tmp_path / "requirements.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert read_requirements(path) == ["One==1.0 --hash=sha256:ab", 'two[extra]>=2; python_version >= "3"']


@pytest.mark.parametrize("line", ["-e .", "./folder", "a @ file:///a.zip", "a.tar.gz", "--no-binary :all:", "a=1"])
def test_a_requirement_that_is_not_a_name_is_refused_by_line(tmp_path, line):
    (path := tmp_path / "requirements.txt").write_text(f"fine\n{line}\n")
    with pytest.raises(InputError, match=r"requirements\.txt, line 2"):
        read_requirements(path)


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', pytest.param("[" * 10**5, id="deep")])
def test_what_is_not_a_manifest_is_named(tmp_path, text):
    (path := tmp_path / "given.json").write_text(text)
    with pytest.raises(InputError, match=r"given\.json"):
        read_manifest(path)
