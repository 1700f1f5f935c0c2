"""Real pip and apt-get, in cells and in builds."""

import anyio
import pytest

import stockade
from stockade.client.warden import ask
from stockade.errors import InputError
from stockade.evidence.folder import read_events
from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.mirror.fill import Order, stock_mirror
from stockade.spec.document import parse
from stockade.spec.policy.policy import Policy
from stockade.wire.images import RemoveImage
from stockade.wire.mirrors import RemoveMirror
from tests.images.samples import Contents

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module", autouse=True)
def stocked(home, upstream):
    order = Order(python=["top-level"], debian=["top+tool"], apt_sources=[upstream.apt], files=[upstream.scripted])
    anyio.run(stock_mirror, "samples", order)


async def shell(cell, script):
    result = await cell.exec(["sh", "-c", f"exec 2>&1; {script}"], timeout=240)
    return result.returncode, result.stdout.decode()


def requests(run, found):
    events = read_events(run.evidence)
    fields = [event.fields for event in events if event.kind == "mirror.request" and event.fields["found"] is found]
    return {(each.get("ecosystem"), each.get("package")) for each in fields}


@pytest.mark.parametrize("isolation", ["gvisor", pytest.param("container", marks=pytest.mark.slow)])
async def test_what_is_stocked_installs_and_a_miss_fails_and_is_recorded(isolation):
    async with stockade.open_run({"isolation": isolation, "mirror": "samples"}) as run, run.cell() as cell:
        status, output = await shell(cell, "pip install top-level && python -c 'import below; print(below.VERSION)'")
        assert (status, output.split()[-1]) == (0, "2.0"), output
        status, output = await shell(cell, "apt-get update && apt-get install -y top+tool && top+tool && below-tool")
        assert status == 0 and output.endswith("top+tool ran\nbelow-tool ran\n"), output
        assert "\nW: " not in output

        # Upstream has all of these but the last.
        for command, refusal in {
            "pip install unstocked": "No matching distribution",
            "pip install scripted": "No matching distribution",
            "apt-get install -y unstocked-tool": "no installation candidate",
            "apt-get install -y below-tool unheard-of": "Unable to locate",
        }.items():
            status, output = await shell(cell, command)
            assert status and refusal in output, output
        with pytest.raises(InputError, match="is using the mirror"):
            await ask(RemoveMirror(name="samples"))
    missed = {"python": ["unstocked", "scripted"], "debian": ["unstocked-tool", "unheard-of"]}
    assert requests(run, False) == {(ecosystem, name) for ecosystem, names in missed.items() for name in names}
    assert ("python", "below-2.0-py3-none-any.whl") in requests(run, True)


async def test_a_source_distribution_installs_where_the_policy_permits_it(upstream):
    policy = {"isolation": "container", "mirror": {"name": "samples", "install_scripts": True}}
    async with stockade.open_run(policy) as run, run.cell() as cell:
        status, output = await shell(cell, f"pip install scripted && python -c 'import scripted' && ls {upstream.mark}")
    assert status == 0, output
    assert not upstream.mark.exists()


async def test_a_mirror_that_is_not_stocked_starts_nothing():
    with pytest.raises(InputError, match="`absent`, which has not been stocked"):
        async with stockade.open_run({"isolation": "container", "mirror": "absent"}):
            pass


@pytest.mark.slow
async def test_a_build_installs_from_the_mirror_and_its_image_keeps_no_trace_of_it(tmp_path):
    policy = parse(Policy, {"build": {"mirror": "samples"}}, "the test")
    text = "FROM stockade/default\nRUN apt-get update && apt-get install -y top+tool && pip install top-level\n"
    built = await build_image(tmp_path, text, policy=policy, cache=False)
    contents = Contents(built)
    await ask(RemoveImage(reference=built))
    assert "usr/bin/below-tool" in contents.members
    assert any(name.endswith("/below.py") for name in contents.members)
    assert [name for name, member in contents.members.items() if "stockade-m" in name or "apt-miss" in name] == []
    assert not any("PIP_" in variable for variable in contents.image.config.env)
    with pytest.raises(InputError, match="`samples` does not hold unstocked"):
        await build_image(tmp_path, "FROM stockade/default\nRUN pip install unstocked\n", policy=policy)
