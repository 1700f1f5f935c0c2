"""What the cluster's tests share."""

import contextlib
import functools
import sys

import anyio

import stockade
from tests.cluster.kubernetes import NODE_MEMORY
from tests.gates.gating import stockade as command
from tests.wardens import wait_until


def one_to_a_node(**more):
    """A policy two of whose cells do not fit on one node."""
    budgets = {"memory": NODE_MEMORY // 2} | more.pop("budgets", {})
    return {"isolation": "container", "budgets": budgets} | more


def node_of(cell):
    return cell._home.address.node


@contextlib.asynccontextmanager
async def a_cell_on_each_node(**policy):
    async with (
        stockade.open_run(one_to_a_node(**policy)) as run,
        run.cell(sample="one") as one,
        run.cell(sample="other") as other,
    ):
        assert node_of(one) != node_of(other)
        yield run, *sorted((one, other), key=node_of)


async def in_thread(function, *arguments, **options):
    return await anyio.to_thread.run_sync(functools.partial(function, *arguments, **options))


async def until(condition):
    return await in_thread(wait_until, condition, 120)


async def stockade_says(*words):
    return await in_thread(command, *words)


def hears(capsys, text):
    """A condition: that this has been said on standard error."""
    said = []

    def has_been_said():
        said.append(err := capsys.readouterr().err)
        print(err, end="", file=sys.__stdout__)  # so that a failure shows what was said in its place
        return text in "".join(said)

    return has_been_said
