"""Layered images in real cells."""

import shutil
import tarfile
from pathlib import Path

import pytest

import stockade
from stockade.cell.storage.packs import MAX_PARTITIONS, group
from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.images.store import Record, Store
from stockade.inputs.images.pull import import_image
from stockade.spec.cell.cell import MAX_SERVICES, Mount
from stockade.spec.cell.manifests import MAX_LAYERS
from stockade.tools.installed import installed_tools
from stockade.wire.images import ListImages, LookForFiles, RemoveImage
from tests.images.samples import LOWER, SHOW, SHOWN, UPPER, oci_layout, shell_layer, small_layer
from tests.vm.cells import open_cell, policy, service, shell
from tests.wardens import running_warden

pytestmark = pytest.mark.anyio

RELEASED_IMAGES = Path(__file__).parents[1] / "released/0.1.0/home/images"
VM = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return shell_layer(tmp_path_factory.mktemp("base"))


@pytest.fixture
async def stored(home, tmp_path):
    names = []

    async def store(layers):
        names.append(name := f"test/layers-{len(names)}")
        await import_image(name, oci_layout(tmp_path / name, layers, {}))
        return name

    yield store
    for name in names:
        await ask(RemoveImage(reference=name))


def rules(request, isolation):
    if isolation in ("vm", "nested"):
        request.getfixturevalue("guest")
        return policy(isolation, {"memory": "2GiB"})
    return {"isolation": isolation}


@pytest.fixture(params=["container", "gvisor", pytest.param("vm", marks=VM), pytest.param("nested", marks=VM)])
def isolated(request):
    return rules(request, request.param)


async def test_a_cell_and_its_volume_show_the_layers_merged(isolated, stored, base):
    image = await stored([base, {}, LOWER, {}, UPPER])
    volume = Mount(kind="volume", source="kept", target="/data")
    async with open_cell(isolated, service(image=image), service("other", image, mounts=(volume,))) as cell:
        for name in ("default", "other"):
            assert await shell(cell, SHOW.format("/data"), name) == SHOWN
            listed = (await shell(cell, "cat /data/twin; echo; ls -ln /data/text", name, user="agent")).split()
            assert listed[:4] == ["upper", "-rw-------", "2", "1000"]
        assert await shell(cell, "rm -r /data/old; echo mine >/data/text; cat /data/text") == "mine"
        assert await shell(cell, "cat /data/text", "other") == "upper"


@pytest.mark.slow
@pytest.mark.timeout(3000)
async def test_sixteen_services_have_a_hundred_layers_each(isolated, spare_home, base, tmp_path):
    """Under `vm` they share only their base. On the host, so many loop devices would stay in /dev for good."""
    store, tree, services = Store(spare_home), installed_tools().tree, []
    with running_warden(spare_home):
        await import_image("base", oci_layout(tmp_path, [base], {}))
        for number in range(MAX_SERVICES):
            name, mark = f"service-{number}", number if isolated["isolation"] == "vm" else 0
            if mark == number:
                files = [{f"layers/{step}": b"%d\n" % mark, "top": b""} for step in range(98)]
                middle = [small_layer(tree, spare_home.path, each) for each in files]
            made = dict([*middle, small_layer(tree, spare_home.path, {"top": name.encode()})])
            layers = (*store.resolve("base").record.layers, *made)
            store.add(Record(name=f"{name}:latest", layers=layers, docker_config={}, origin="a test"), made.values())
            services.append((service(name, name, networks=()), mark))
        async with open_cell(isolated, *(each for each, _ in services)) as cell:
            for each, mark in services:
                assert (await shell(cell, "cat /layers/* /top", each.name)).split() == [str(mark)] * 98 + [each.name]


async def test_an_image_that_the_first_release_stored_runs_under_its_digest(spare_home):
    shutil.copytree(RELEASED_IMAGES, spare_home.images, dirs_exist_ok=True)
    with running_warden(spare_home):
        for isolation in ("container", "gvisor"):
            async with stockade.open_run({"isolation": isolation}) as run, run.cell("hello:2") as cell:
                assert await cell.read_file("/greeting") == b"hello\n"
                used = cell.facts["images"]["default"]
                assert used["digest"] == "sha256:610e185a7e682c73231212f24c639018680cb3e14fa36df96a8e605f0d43af3a"
                assert used["substitutions"] == {"hello:2": "greeting:1"}


async def test_images_share_their_base_and_the_list_says_so(home, stored, base):
    names = [await stored([base, {"own": bytes([number]) * 100_000}]) for number in (1, 2)]
    first, second = (Store(home).resolve(name).disks for name in names)
    assert first[0] == second[0] and first[1] != second[1]
    listed = next(image for image in (await ask(ListImages())).images if image.reference == f"{names[0]}:latest")
    assert 100_000 < listed.own_bytes < 120_000 and listed.shared_bytes == first[0].stat().st_size


async def test_a_look_into_an_image_sees_what_a_cell_would(stored):
    link = {"type": tarfile.SYMTYPE, "linkname": "../data/old"}
    image = await stored([LOWER | {"usr/bin": link}, UPPER])
    for folder, names in (("/data", ["text"]), ("/usr/bin", ["b"]), ("/data/was-folder", []), ("/none", [])):
        asked = LookForFiles(reference=image, names=["a", "b", "gone", "text"], folders=(folder,))
        assert (await ask(asked)).names == names


async def test_a_running_cell_keeps_the_layers_of_a_removed_image_until_it_ends(home, base, tmp_path):
    await import_image("test/leaving", oci_layout(tmp_path, [base, {"note": b"still here"}], {}))
    own = Store(home).resolve("test/leaving").disks[-1]
    async with stockade.open_run({"isolation": "container"}) as run, run.cell("test/leaving") as cell:
        await ask(RemoveImage(reference="test/leaving"))
        assert (await shell(cell, "cat /note"), own.exists()) == ("still here", True)
    assert not own.exists()


async def test_too_many_layers_are_refused_before_any_is_unpacked(home, tmp_path):
    with pytest.raises(InputError, match=f"has {MAX_LAYERS + 1} layers"):
        await import_image("bad", oci_layout(tmp_path, [{}] * (MAX_LAYERS + 1), {}))


@pytest.mark.parametrize("count", [0, 12, 13, 266, 267, MAX_SERVICES * MAX_LAYERS])
def test_any_cells_layers_fit_in_firecrackers_disks_and_only_the_smallest_are_copied(tmp_path, count):
    layers = [tmp_path / str(number) for number in range(count)]
    for size, layer in enumerate(layers):
        with layer.open("wb") as file:
            file.truncate(size)
    groups = group(layers, 12)
    assert len(groups) == min(count, 12) and all(0 < len(each) <= MAX_PARTITIONS for each in groups)
    assert sorted(layer for each in groups for layer in each) == sorted(layers)
    alone = {each[0] for each in groups if len(each) == 1}
    assert alone == set(layers[count - len(alone) :])
