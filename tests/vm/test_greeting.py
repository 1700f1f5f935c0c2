"""Guests with RDRAND differ even unseeded, so the seed's own path is followed here, from the host to the ioctls."""

import asyncio
import socket
import struct

from stockade.cell.microvm.hypervisor import Started
from stockade.cell.microvm.launch import _greet
from stockade.engine import guest


def greeting():
    ours, theirs = socket.socketpair()

    async def connect():
        return ours

    with ours, theirs:
        theirs.send(guest.READY)
        assert asyncio.run(_greet(Started(None, connect))) is ours
        return guest.GREETING.unpack(theirs.recv(guest.GREETING.size))


def test_each_guest_is_sent_a_seed_of_its_own():
    seeds = {greeting()[0] for _ in range(3)}
    assert len(seeds) == 3 and all(len(set(seed)) > 32 for seed in seeds)


def test_the_guest_credits_the_seed_and_then_reseeds(monkeypatch):
    calls, seed = [], bytes(range(64))
    monkeypatch.setattr(guest.fcntl, "ioctl", lambda _, *call: calls.append(call))
    guest._reseed(seed)
    assert calls == [(0x40085203, struct.pack("ii", 512, 64) + seed), (0x5207,)]
