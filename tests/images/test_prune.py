import json
import os
import time
from pathlib import Path

import anyio
import pytest

import stockade
from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.images.prune import own_sizes, prune
from stockade.images.store import Store
from stockade.inputs.images.pull import import_image
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.cell.image import canonical
from stockade.spec.home import Home
from stockade.wire.images import PruneImages
from tests.images.samples import leftovers, oci_layout
from tests.images.test_store import add
from tests.wardens import running_warden, wait_until

DAY = 86400


def age(store, days_by_name):
    for path in store.home.images.rglob("names/*.json"):
        if days := days_by_name.get(json.loads(path.read_text())["name"]):
            os.utime(path, (time.time() - days * DAY,) * 2)


def disks(store):
    return "".join(sorted(path.name[0] for path in store.home.images.glob("disks/*")))


def pruned(store, days=None, keep=None, dry_run=False):
    done = prune(store, days and days * DAY, keep, dry_run=dry_run)
    return [image.reference for image in done.images], done.freed_bytes, done.kept_bytes


@pytest.fixture
def store(tmp_path):
    """Each layer takes one byte, and all three images stand on layer 0."""
    store = Store(Home(tmp_path))
    for name, layers in (("old:1", "012"), ("middle:1", "023"), ("new:1", "04")):
        add(store, name, layers)
    age(store, {"old:1": 30, "middle:1": 10})
    return store


def test_own_size_counts_the_layers_that_no_different_image_has(store):
    add(store, "twin:1", "04")
    assert own_sizes(store.images()) == [1, 1, 1, 1]


def test_by_age_and_by_size_the_least_lately_used_go_first(store):
    assert pruned(store) == ([], 0, 5)
    assert pruned(store, keep=2, dry_run=True) == (["old:1", "middle:1"], 3, 2) and disks(store) == "01234"
    assert pruned(store, days=20) == (["old:1"], 1, 4) and disks(store) == "0234"
    with store.holding([store.resolve("middle:1")]):
        pass
    age(store, {"new:1": 1})
    assert pruned(store, keep=3) == (["new:1"], 1, 3)


def test_an_image_that_was_just_asked_for_is_not_old(store):
    store.find("old:1")
    assert pruned(store, days=5)[0] == ["middle:1"]


def test_an_image_whose_layer_was_deleted_by_hand_is_listed_and_says_so_when_used(store):
    store.resolve("new:1").disks[-1].unlink()
    assert [image.describe()["size_bytes"] for image in store.images()] == [3, 1, 3]
    with pytest.raises(InputError, match="new:1 has lost its layer"):
        store.resolve("new:1")


def test_what_is_in_use_or_cannot_be_pulled_again_stays(store):
    add(store, canonical(DEFAULT_IMAGE), "5")
    Store(store.home, 1000).alias("python:*", "middle:1")
    with store.holding([store.resolve("old:1")]):
        assert pruned(store, keep=1)[0] == ["new:1"]
    assert pruned(store, keep=1)[0] == ["old:1"]


def test_a_member_prunes_their_own_and_root_everyones(store):
    ann, ben = Store(store.home, 1000), Store(store.home, 1001)
    add(ann, "hers:1", "056")
    add(ben, "his:1", "07")
    assert pruned(ann, keep=1) == (["hers:1"], 2, 0) and disks(store) == "012347"
    age(store, {"his:1": 40})
    assert pruned(store, days=35)[0] == ["his:1"]


def test_a_layer_that_an_import_counts_on_outlasts_a_prune(store):
    with store.holding(layers=store.layers().values()):
        assert len(pruned(store, days=1)[0]) == 2 and disks(store) == "01234"
        add(store, "arriving:1", "01")
    assert disks(store) == "014"


@pytest.mark.parametrize("steps", range(9))
def test_a_kill_at_any_step_leaves_whole_images_and_the_next_prune_finishes(store, monkeypatch, steps):
    left = iter(range(steps))

    def counted(change):
        def step(path, *more):
            if next(left, None) is None:
                raise SystemExit
            return change(path, *more)

        return step

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        for name in ("rename", "unlink"):
            patch.setattr(Path, name, counted(getattr(Path, name)))
        add(store, "new:1", "056")
        pruned(store, days=1)
    assert not store.unreadable() and all(disk.exists() for image in store.images() for disk in image.disks)
    pruned(store, days=1)
    assert disks(store) in ("04", "056")


@pytest.mark.anyio
async def test_a_warden_killed_in_an_import_loses_nothing_and_a_prune_spares_a_running_cell(spare_home, tmp_path):
    base, store = {"base": b"shared"}, Store(spare_home)
    long = oci_layout(tmp_path / "long", [base, *({"own": b"%d" % number} for number in range(100))], {})
    with running_warden(spare_home) as warden:
        for name in ("busy", "idle"):
            await import_image(name, oci_layout(tmp_path / name, [base, {"own": name.encode()}], {}))
        before = set(spare_home.images.glob("disks/*"))

        def kill_after_one_layer():
            wait_until(lambda: list(spare_home.cells.glob("*/*.erofs")), 300)
            warden.kill()

        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, kill_after_one_layer)
            with pytest.raises(stockade.StockadeError):
                await import_image("long", long)
    with running_warden(spare_home):
        wait_until(lambda: not leftovers(spare_home))
        assert (store.find("long"), set(spare_home.images.glob("disks/*"))) == (None, before)
        shared, idle = store.resolve("idle").disks
        async with stockade.open_run({"isolation": "container"}) as run, run.cell("busy") as cell:
            removed = (await ask(PruneImages(keep=1))).removed
            assert "idle:latest" in removed and "busy:latest" not in removed and not idle.exists()
            assert (await cell.read_file("/base"), await cell.read_file("/own")) == (b"shared", b"busy")
        assert "busy:latest" in (await ask(PruneImages(keep=1))).removed and not shared.exists()
