"""What one user of a shared warden can and cannot do to another's images."""

import hashlib
import json
import pickle
import subprocess
import sys

import pytest

import stockade
from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.images.store import Store
from stockade.inputs.images.pull import import_image
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.policy.build import BuildBudgets
from stockade.spec.policy.policy import Policy
from stockade.wire.builds import BuildImage, Recipe
from stockade.wire.images import (
    AliasImage,
    FindImage,
    FindMissingLayers,
    ImportImage,
    ListImages,
    NameImage,
    PruneImages,
    RemoveImage,
    ResolveImage,
)
from tests.images.samples import oci_layout, tar_of
from tests.wardens import running_warden

pytestmark = pytest.mark.anyio

GROUP, ANN, BEN = 64123, 64124, 64125
PINNED = f"app@sha256:{'1' * 64}"
# All is imported first, since the checkout may lie where only root can read.
AS_USER = f"""
import anyio, anyio._backends._asyncio, os, pickle, sys, stockade
from stockade.client.warden import ask
requests = pickle.load(sys.stdin.buffer)
os.setgroups([]); os.setgid({GROUP}); os.setuid(int(sys.argv[1]))

async def answer(request, body=None):
    try:
        return await ask(request, body=body)
    except stockade.StockadeError as error:
        return error.message

async def main():
    return [await answer(*each) if isinstance(each, list) else await answer(each) for each in requests]
pickle.dump(anyio.run(main), sys.stdout.buffer)
"""


def as_user(uid, *requests):
    """The reply to each, or its error's message."""
    argv = [sys.executable, "-c", AS_USER, str(uid)]
    return pickle.loads(subprocess.check_output(argv, input=pickle.dumps(requests)))


def importing(name, archive):
    return [ImportImage(name=name, origin="a test", budgets=BuildBudgets()), [archive]]


def packed(layout):
    return subprocess.check_output(["tar", "-cC", layout, "."])


@pytest.fixture
def shared(spare_home):
    with running_warden(spare_home, "--group-id", str(GROUP)):
        yield spare_home


async def test_a_members_names_and_aliases_change_nobody_elses_image(shared):
    default = ResolveImage(reference=DEFAULT_IMAGE)
    roots = (await ask(default)).digest
    made, own, _, aliased, *_, refused = as_user(
        ANN,
        importing(DEFAULT_IMAGE, tar_of({"a": b""})),
        default,
        AliasImage(name="python:*", target=DEFAULT_IMAGE),
        ResolveImage(reference="python:3"),
        RemoveImage(reference=DEFAULT_IMAGE),
        RemoveImage(reference=DEFAULT_IMAGE),
    )
    assert made.digest == own.digest == aliased.digest != roots
    assert "belongs to root" in refused
    as_user(ANN, importing(DEFAULT_IMAGE, tar_of({"a": b""})))
    bens, found, pruned = as_user(BEN, default, FindImage(reference="python:3"), PruneImages(keep=1))
    assert (bens.digest, found.image, pruned.removed) == (roots, None, [])
    assert ((await ask(default)).digest, (await ask(FindImage(reference="python:3"))).image) == (roots, None)


def test_a_members_build_never_has_anothers_cache(shared):
    def building(step):
        text = f"FROM {DEFAULT_IMAGE}\nRUN --mount=type=cache,target=/c {step}\n"
        bases = {DEFAULT_IMAGE: DEFAULT_IMAGE}
        recipe = Recipe(dockerfile=text, args={}, target=None, bases=bases, folders=(), images={}, files="")
        policy = Policy(isolation="gvisor")
        return [BuildImage(recipe=recipe, policy=policy, cache_scope="the same", origin="a test"), [bytes(1024)]]

    wrote, read = as_user(ANN, building("touch /c/planted"), building("cat /c/planted"))
    assert wrote.image and read.image
    assert "/c/planted: No such file" in as_user(BEN, building("cat /c/planted"))[0]


async def test_naming_a_digest_gains_nobody_anothers_layer(shared, tmp_path):
    layout = oci_layout(tmp_path, [secret := {"flag": b"private"}], {})
    whole, lacking = (
        packed(layout),
        FindMissingLayers(diff_ids=[f"sha256:{hashlib.sha256(tar_of(secret)).hexdigest()}"]),
    )
    next(blob for blob in layout.glob("blobs/*/*") if blob.read_bytes().startswith(b"\x1f\x8b")).unlink()
    hollow = importing("hollow", packed(layout))
    made, missing, again = as_user(ANN, importing("private", whole), lacking, hollow)
    assert (missing.diff_ids, again.digest) == ([], made.digest)
    missing, refused, named, listed = as_user(
        BEN, lacking, hollow, NameImage(name="mine", target=made.digest), ListImages()
    )
    assert missing.diff_ids == lacking.diff_ids and "lacks its layer 1" in refused and "not in the store" in named
    assert made.digest not in [image.digest for image in listed.images]
    # Once he has sent it himself, the disk is shared.
    as_user(BEN, importing("mine", whole))
    assert Store(shared, ANN).resolve("private").disks == Store(shared, BEN).resolve("mine").disks


async def test_content_under_a_pinned_digest_is_a_substitution_unless_it_was_verified(shared, tmp_path):
    default = await ask(NameImage(name=PINNED, target=DEFAULT_IMAGE))
    async with stockade.open_run({"isolation": "container"}) as run, run.cell(PINNED) as cell:
        assert cell.facts["images"]["default"]["substitutions"] == {PINNED: default.digest}
    layout = oci_layout(tmp_path, [{"a": b""}], {})
    true_name = "app@" + json.loads((layout / "index.json").read_text())["manifests"][0]["digest"]
    assert (await import_image(true_name, layout)).substitutions == {}
    assert list((await import_image(PINNED, layout)).substitutions) == [PINNED]
    other_command = ImportImage(name=true_name, origin="a test", budgets=BuildBudgets(), command=("other",))
    assert list((await ask(other_command, body=[packed(layout)])).substitutions) == [true_name]


@pytest.mark.parametrize("name", ["stockade/build:0123", "docker.io/stockade/build", f"sha256:{'1' * 64}"])
async def test_no_request_gives_content_a_builds_name_or_a_digest(bare_home, tmp_path, name):
    (tmp_path / "a").touch()
    await import_image("any", tmp_path)
    for attempt in (import_image(name, tmp_path), ask(NameImage(name=name, target="any"))):
        with pytest.raises(InputError, match="which only"):
            await attempt
    for pattern in (name, "stockade/build:*"):
        with pytest.raises(InputError, match="which only"):
            await ask(AliasImage(name=pattern, target="any"))
