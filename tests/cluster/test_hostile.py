"""What one node says costs its client a clear error at most, and takes nothing from what holds on the others.

These need no cluster. tests/remote/test_hostile.py covers what any host can say.
"""

import contextlib
import json
import socket
import threading

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stockade
from stockade.api.run import lone_service
from stockade.client import warden as client
from stockade.client.cluster import images, routing, sharing
from stockade.client.cluster.nodes import Node
from stockade.client.transport import Link, Transport
from stockade.engine.framing import HEADER, Kind, decode_header, encode, pack, unpack
from stockade.spec.hosts import parse_address
from stockade.spec.policy.build import BuildBudgets
from stockade.wire.orders import Kill
from stockade.wire.version import Hello
from tests.remote.test_hostile import CELL, anything, places

CLUSTER = parse_address("k8s://context/stockade")
FALLEN, SOUND = Node(CLUSTER.at("fallen")), Node(CLUSTER.at("sound"))
DISK = "d" * 64


def honest():
    first = {"kind": "canary", "value": "V", "cell": CELL, "detail": "/secret"}
    stored = {"reference": "copy", "digest": "d", "substitutions": {}, "origin": "", "created": 0, "size_bytes": 0}
    return {
        "ShareRun": {"used": {"tokens": 5}, "news": [first]},
        "Locate": {"names": ["named"], "spread": [f"spread-{CELL}"]},
        "Kill": {"cells": []},
        "DescribeOriginal": {"reference": "a:1", "disks": [DISK], "docker_config": {"Env": []}, "substitutions": {}},
        "ExportLayer": {},
        "wanted": {"ready": {"disks": [DISK]}},
        "ImportCopy": stored,
    }


def serve(connected, script, heard):
    with connected, connected.makefile("rb") as incoming, contextlib.suppress(OSError):
        connected.sendall(encode(Kind.NOTE, 0, pack(Hello.ours(60).as_json())))
        while header := incoming.read(HEADER.size):
            kind, number, length = decode_header(header)
            payload = incoming.read(length)
            if kind is Kind.END:
                connected.sendall(encode(Kind.RESULT, number, pack(script["ImportCopy"])))
            elif kind is Kind.OPEN:
                heard.append(asked := unpack(payload))
                kind, name = (Kind.NOTE, "wanted") if asked["op"] == "ImportCopy" else (Kind.RESULT, asked["op"])
                connected.sendall(encode(kind, number, pack(script[name])))
                if name == "wanted" and not script[name].get("ready"):
                    return  # or the client would rightly wait


@contextlib.contextmanager
def two_nodes(script, state):
    """Gives the requests that each has heard."""
    heard, scripts = {FALLEN: [], SOUND: []}, {FALLEN: script, SOUND: honest()}

    async def reach(node):
        near, far = socket.socketpair()
        threading.Thread(target=serve, args=(far, scripts[node], heard[node]), daemon=True).start()
        return Transport(near.fileno(), near.fileno(), near.close, Link(node.name, 60, lambda: None))

    async def nodes_of(cluster):
        return dict.fromkeys(heard, True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "reach", reach)
        patch.setattr(routing, "nodes_of", nodes_of)
        patch.setattr(routing, "_cells", {})
        patch.setattr(sharing, "_EVERY_S", 0.001)
        patch.setenv("XDG_STATE_HOME", str(state))
        yield heard


def asked(heard, operation):
    return [each["arguments"] for each in heard if each["op"] == operation]


async def copy(source, target):
    original = await client.ask(images.DescribeOriginal(reference="a"), home=source)
    await images.CellImages(lone_service("a"), source, {"a": original}).send_to(target, BuildBudgets())


async def everything():
    shared = sharing.Sharing()
    for step in (
        lambda: shared.join(FALLEN, "one", lambda error: None),
        lambda: copy(FALLEN, SOUND),
        lambda: copy(SOUND, FALLEN),
        lambda: routing.ask_all(Kill(names=["named"]), CLUSTER),
    ):
        with contextlib.suppress(stockade.StockadeError):
            await step()
    await shared.join(SOUND, "other", lambda error: None)


def with_lists_opened(script):
    return script | {"first": script["ShareRun"]["news"][0]}


@given(st.sampled_from(list(places(with_lists_opened(honest())))), anything | st.lists(anything, max_size=2))
def test_any_value_in_any_reply_leaves_the_other_node_stoppable_and_sharing(tmp_path_factory, path, value):
    script = place = with_lists_opened(json.loads(json.dumps(honest())))
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    with two_nodes(script, tmp_path_factory.mktemp("fuzz")) as heard:
        anyio.run(everything)
    assert asked(heard[SOUND], "Kill") and asked(heard[SOUND], "ShareRun")


@pytest.mark.anyio
async def test_a_node_cannot_take_back_what_it_has_used(tmp_path):
    with two_nodes(script := honest(), tmp_path) as heard:
        await (shared := sharing.Sharing()).join(FALLEN, "one", lambda error: None)
        script["ShareRun"]["used"]["tokens"], before = 0, len(heard[FALLEN])
        while len(heard[FALLEN]) < before + 3:
            await anyio.sleep(0.001)
        await shared.join(SOUND, "other", lambda error: None)
    [told, *_] = asked(heard[SOUND], "ShareRun")
    assert (told["used"], told["news"]) == ({"tokens": 5}, honest()["ShareRun"]["news"])


@pytest.mark.anyio
async def test_a_node_gets_no_layer_of_another_image_by_asking_for_it(tmp_path):
    with two_nodes(honest() | {"wanted": {"ready": {"disks": ["e" * 64, DISK, DISK]}}}, tmp_path) as heard:
        await copy(SOUND, FALLEN)
    assert [each["disk"] for each in asked(heard[SOUND], "ExportLayer")] == [DISK]


@pytest.mark.anyio
async def test_a_node_cannot_claim_the_cell_of_another(tmp_path):
    with two_nodes(honest(), tmp_path), pytest.raises(stockade.HostError, match=r"Both .* claim the cell named"):
        await routing.node_of("named", CLUSTER)


@pytest.mark.parametrize(
    ("text", "context", "name"),
    [
        ("k8s://admin@prod/evals", "admin@prod", "k8s://admin@prod/evals"),
        ("k8s://arn:aws:eks:x:1:cluster/a/evals-wardens:n.1", "arn:aws:eks:x:1:cluster/a", None),
    ],
)
def test_a_clouds_context_is_an_address_and_root_meets_the_same_nodes(text, context, name):
    address = parse_address(text)
    assert (str(address), address.context, address.namespace) == (text, context, "evals")
    assert address.name == (name or text.replace("-wardens", ""))


@pytest.mark.parametrize("text", ["k8s://only", "k8s://--token=x/a", "k8s://a/b:", "k8s://a/b:n,x=y", "k8s://a/../b?"])
def test_an_address_is_only_an_address(text):
    with pytest.raises(ValueError, match="k8s://CONTEXT/NAMESPACE"):
        parse_address(text)
