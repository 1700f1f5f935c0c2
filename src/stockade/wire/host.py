"""Operations on the warden's host as a whole."""

from stockade.wire.message import Reply, Request


class Alive(Reply):
    pid: int
    jobs: int


class Ping(Request[Alive]):
    pass


class Teardown(Reply):
    verified: bool
    survivors: list[str]
    failures: list[str]


class Swept(Reply):
    swept: dict[str, Teardown]


class Sweep(Request[Swept]):
    """Destroys what has no living owner."""
