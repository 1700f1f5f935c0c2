"""Which host is meant, if it is not this machine, and where the client keeps what it knows of each."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote

from stockade.errors import InputError
from stockade.spec.home import Home

HOST_VARIABLE = "STOCKADE_HOST"
# No part can begin with a dash, or hold what a shell would act on where the user's configuration expands it.
_SSH = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@-]{0,63})@)?(?P<host>\w[\w.-]{0,127}|\[[0-9A-Fa-f:.]{2,45}\])(?::(?P<port>[0-9]{1,5}))?/?",
    re.ASCII,
)
# A context's name may hold slashes and colons, as a cloud's often does, so the namespace follows the last slash.
_K8S = re.compile(
    r"k8s://(?P<context>\w[\w.@:/+-]{0,199})/(?P<namespace>[a-z0-9][a-z0-9-]{0,62})"
    r"(?::(?P<node>[a-z0-9][a-z0-9.-]{0,252}))?",
    re.ASCII,
)
_WARDENS = "-wardens"
FORMS = "ssh://[USER@]HOST[:PORT] or k8s://CONTEXT/NAMESPACE[:NODE]"


@dataclass(frozen=True)
class SshAddress:
    user: str | None
    host: str
    port: int | None

    @property
    def name(self) -> str:
        """Without the user, since every account there reaches the same warden and the same key."""
        return f"ssh://{self.host}" + (f":{self.port}" if self.port else "")

    def __str__(self) -> str:
        return self.name.replace("//", f"//{self.user}@") if self.user else self.name


@dataclass(frozen=True)
class ClusterAddress:
    """A whole cluster, or one node. Whoever may enter the wardens' own namespace is root to them."""

    context: str
    namespace: str
    node: str | None = None
    as_root: bool = False

    @property
    def name(self) -> str:
        """As a user would write it, since root reaches the same wardens and the same keys."""
        return str(replace(self, as_root=False))

    @property
    def doors_namespace(self) -> str:
        return self.namespace + _WARDENS * self.as_root

    def for_root(self) -> "ClusterAddress":
        return replace(self, as_root=True)

    def at(self, node: str | None) -> "ClusterAddress":
        return replace(self, node=node)

    def __str__(self) -> str:
        return f"k8s://{self.context}/{self.doors_namespace}" + (f":{self.node}" if self.node else "")


Address = SshAddress | ClusterAddress


def parse_address(text: str) -> Address:
    """Raises ValueError."""
    if found := _K8S.fullmatch(text.strip()):
        namespace = found["namespace"].removesuffix(_WARDENS)
        return ClusterAddress(found["context"], namespace, found["node"], namespace != found["namespace"])
    found = _SSH.fullmatch(text.strip())
    if not found or (found["port"] and not 0 < int(found["port"]) < 65536):
        raise ValueError(f"expected {FORMS}")
    return SshAddress(found["user"], found["host"], int(found["port"]) if found["port"] else None)


def address_from(text: str, source: str) -> Address:
    try:
        return parse_address(text)
    except ValueError as error:
        fix = "Put any other setting in ~/.ssh/config, and name its `Host` here."
        fix = "`kubectl config get-contexts` lists your contexts." if text.strip().startswith("k8s:") else fix
        raise InputError(f"{source}: {text[:200]!r} is not a host: {error}.", fix) from None


def named_address() -> Address | None:
    """None means this machine."""
    text = os.environ.get(HOST_VARIABLE, "").strip()
    return address_from(text, HOST_VARIABLE) if text else None


def named_cluster() -> ClusterAddress | None:
    """None unless STOCKADE_HOST names a whole cluster."""
    address = named_address()
    return address if isinstance(address, ClusterAddress) and not address.node else None


@contextlib.contextmanager
def host_restored() -> Iterator[None]:
    """A plan that is adopted within this names the host only until its end."""
    before = os.environ.get(HOST_VARIABLE, "")
    try:
        yield
    finally:
        if os.environ.get(HOST_VARIABLE, "") != before:
            os.environ[HOST_VARIABLE] = before


@contextlib.contextmanager
def narrower_host_kept() -> Iterator[None]:
    """A plan that is adopted within this yields to a variable that names its host by another account, or one node."""
    before = named_address()
    yield
    if before and (after := named_address()):
        whole = before.at(None) if isinstance(before, ClusterAddress) else before
        if after.name in (before.name, whole.name):
            os.environ[HOST_VARIABLE] = str(before)


def client_home() -> Home:
    """The user's own state. It is laid out as a warden's home is, as far as it goes."""
    return Home(Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "stockade").absolute())


def kept_home(name: str) -> Home:
    """A host's pinned key, and the copies of its evidence. Whatever reads a warden's home can read this."""
    return Home(client_home().path / "hosts" / quote(name, safe=""))


def kept_homes() -> dict[str, Home]:
    """By the name of each host that this user has met."""
    return {unquote(path.name): Home(path) for path in sorted((client_home().path / "hosts").glob("*/"))}


def kept_nodes(cluster: ClusterAddress) -> dict[ClusterAddress, Home]:
    """Those of its nodes that this user has met."""
    found = {name.rpartition(":")[::2]: home for name, home in kept_homes().items()}
    return {cluster.at(node): home for (whole, node), home in found.items() if whole == cluster.name}


def evidence_homes() -> list[Home]:
    """Wherever a run that is named by its id may lie."""
    return [Home.from_environment(), *kept_homes().values()]
