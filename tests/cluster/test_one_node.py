"""A warden's share in a cluster's work, asked of this machine's own."""

import contextlib
import io
import tarfile

import pytest

import stockade
from stockade.api.run import run_under
from stockade.client.warden import ask, take_lease
from stockade.spec.policy.build import BuildBudgets
from stockade.wire.copies import PIECE, ImportCopy, Original
from stockade.wire.spread import SPREAD_KEY, ShareRun

pytestmark = pytest.mark.anyio


async def test_what_other_nodes_have_used_counts_here(home):
    policy = {"isolation": "container", "budgets": {"run": {"commands": 3}}}
    async with run_under(policy, conditions={SPREAD_KEY: "spread-0123456789ab"}) as run, run.cell() as cell:
        await cell.exec(["true"])
        assert (await ask(ShareRun(run=run.id, age_s=0, used={"commands": 1}, news=[]))).used["commands"] == 1
        await cell.exec(["true"])
        with pytest.raises(stockade.CellStoppedError, match="the run's `commands` budget of 3"):
            await cell.exec(["true"])


async def test_a_copy_whose_layer_is_not_the_originals_is_refused(home):
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("other"))
    original = Original(reference="a:1", disks=["d" * 64], docker_config={}, substitutions={})
    lease = await take_lease(ImportCopy(original=original, origin="a:1", budgets=BuildBudgets()))
    with contextlib.closing(lease.exchange), pytest.raises(stockade.HostError, match="not the original's"):
        assert lease.ready.disks == original.disks
        await lease.exchange.send_body([PIECE.pack(len(tar.getvalue())), tar.getvalue(), PIECE.pack(0)])
        await lease.exchange.reply()
