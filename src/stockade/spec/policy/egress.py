"""What a cell may reach through its gateway. With nothing said, that is nothing."""

import datetime
import ipaddress
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, field_validator, model_validator

from stockade.errors import InputError
from stockade.spec.document import Frozen, parse
from stockade.spec.names import Destination, host_name
from stockade.spec.quantities import Count, Duration

MAX_ENTRIES = 1000
PACKAGE_SOURCES = "this host's package sources"

Variable = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,127}$")]
Remark = Annotated[str, StringConstraints(min_length=1, max_length=200)]


def _name(text: str) -> str:
    if (name := host_name(text)) is None:
        raise ValueError("expected a host name, with no port, wildcard or final dot")
    return name


def _address(text: str) -> str:
    address = ipaddress.ip_address(text)
    if address.is_multicast or address.is_unspecified or "%" in text:
        raise ValueError("expected the address of one host")
    return str(address)


def _moment(value: object) -> object:
    if not re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", str(value)):
        raise ValueError("expected a date, such as 2030-01-31, or a time, such as 2030-01-31T18:00:00Z")
    return value


def _in_utc(moment: datetime.datetime) -> datetime.datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)


Moment = Annotated[datetime.datetime, BeforeValidator(_moment), AfterValidator(_in_utc)]


class Credential(Frozen):
    """A signed token that the cell finds in `env`, and that the gateway demands of each request."""

    env: Variable = Field(description="The variable in which the cell finds the token.")
    lifetime: Duration = Field(default=3600.0, description="How long the token is valid, from the cell's start.")


class Secret(Frozen):
    """Where the client finds a real secret, and the header in which the gateway adds it. Never the value."""

    env: Variable | None = Field(default=None, description="The variable of yours that holds the secret.")
    file: str | None = Field(default=None, description="The file that holds it, in place of `env`.")
    header: Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,63}$")] = Field(
        default="Authorization", description="The header to set, in place of any that the cell sent."
    )
    prefix: Annotated[str, StringConstraints(pattern=r"^([!-~][ -~]{0,63})?$")] = Field(
        default="", description="Text to put before the secret, such as `Bearer` and a space."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError("give either `env` or `file`")
        if self.header.lower() in ("host", "content-length", "transfer-encoding", "connection", "accept-encoding"):
            raise ValueError(f"the header {self.header} cannot carry a secret")
        return self


class Allowed(Frozen):
    """One exception. `name:port` alone is short for `{to: name:port}`."""

    to: Annotated[str, AfterValidator(lambda text: str(Destination.parse(text)))] = Field(
        description="A name and a TCP port, never an address. `*` stands for exactly one label. Write an "
        "international name in its `xn--` form."
    )
    mode: Literal["verify", "intercept", "raw"] = Field(
        default="verify",
        description="`verify` checks a TLS connection's server name and each plain HTTP request. `intercept` also "
        "ends TLS at the gateway and checks each request inside. `raw` passes any protocol unchecked. "
        "`credential`, `secret` and `ca_file` imply `intercept`.",
    )
    authorised_by: Remark | None = Field(
        default=None, description="Who approved the entry. Each `net.flow` event carries it."
    )
    contact: Remark | None = Field(
        default=None, description="Whom to tell in an incident. Each `net.flow` event carries it."
    )
    expires: Moment | None = Field(
        default=None,
        description="A time, or a date, which means the start of that day in UTC. The entry then stops working and "
        "its connections end.",
    )
    credential: Credential | None = Field(
        default=None,
        description="A token for a synthetic target, valid for one cell and this destination. The cell sends it as "
        "`Bearer` or as the password of `Basic`; the gateway checks and removes it, and answers any other "
        "request with 401.",
    )
    secret: Secret | None = Field(
        default=None,
        description="A real secret that the gateway adds to each request, only over verified TLS. The cell never "
        "holds it.",
    )
    ca_file: str | None = Field(
        default=None, description="The authority against which to verify the server. Default: the host's authorities."
    )

    @field_validator("mode", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            Destination.parse(value)  # so that the error names the entry, not a key that the user never wrote
            return {"to": value}
        if isinstance(value, dict) and len(value) == 1 and "." in str(next(iter(value))):
            raise ValueError("expected name:port, with no space after the colon")
        if isinstance(value, dict) and any(value.get(key) for key in ("credential", "secret", "ca_file")):
            return {"mode": "intercept"} | value
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.credential or self.secret or self.ca_file) and self.mode != "intercept":
            raise ValueError("`credential`, `secret` and `ca_file` need `mode: intercept`")
        if self.secret and self.destination.wild:
            raise ValueError("a secret needs an exact name, not a wildcard")
        return self

    @property
    def destination(self) -> Destination:
        return Destination.parse(self.to)

    @property
    def has_terms(self) -> bool:
        return self.expires is not None or self.mode == "intercept"


class Sink(Frozen):
    har: str | None = Field(
        default=None,
        description="A HAR file with response content, of up to 64 MiB and 10,000 entries. A request whose method and "
        "URL match gets the recorded responses in order, and the last one repeats. Cookies are replayed "
        "too, so record without logging in.",
    )


class Limits(Frozen):
    """For one cell. Bytes out and the total of requests are budgets."""

    connections: Count = Field(
        default=128, le=1024, description="Connections open at once, up to 1,024. A further one is reset."
    )
    requests_per_second: float = Field(
        default=100.0,
        gt=0,
        le=10_000,
        description="It allows a burst of five seconds' worth. A further request gets 429 or a reset.",
    )
    idle: Duration = Field(default=300.0, description="A connection that is idle for this long is reset.")


class Egress(Frozen):
    allow: tuple[Allowed, ...] = Field(
        default=(),
        max_length=MAX_ENTRIES,
        description="Up to 1,000 destinations. An entry may be just its `to`. An exact entry beats a wildcard.",
    )
    hosts: dict[Annotated[str, AfterValidator(_name)], Annotated[str, AfterValidator(_address)]] = Field(
        default_factory=dict,
        max_length=MAX_ENTRIES,
        description="Pins a name to one address, which is the only way to reach a private one. A pin alone allows "
        "nothing, and only root may set one that the host policy lacks.",
    )
    adopt_allow_domains: bool = Field(
        default=False,
        description="Allow the names in a task's `x-inspect_k8s_sandbox.allow_domains` on ports 80 and 443. It "
        "loosens no entry of `allow`, and opens no name that is pinned, is intercepted or has an expiry.",
    )
    package_sources: bool = Field(
        default=False,
        description="Allow the sources that apt, pip, npm and go are set up to use where the command is run, even at "
        "a private address. Under a host policy, only those that it lists are allowed.",
    )
    sink: Sink | None = Field(
        default=None,
        description="With `true`, every name that is not allowed resolves, and its ports 80 and 443 answer `200 OK`. "
        "Nothing leaves the host.",
    )
    limits: Limits = Field(
        default_factory=Limits,
        description="Limits on one cell's traffic. The sink counts against the rate, and the mirror does not.",
    )

    @field_validator("sink", mode="before")
    @classmethod
    def _switch(cls, value: object) -> object:
        return {} if value is True else None if value is False else value

    @field_validator("allow", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        if isinstance(value, str | dict):
            raise ValueError("expected a list, such as [files.example.test:443]")
        return () if value is None else value

    @field_validator("hosts", mode="before")
    @classmethod
    def _pinned_once(cls, value: object) -> object:
        if isinstance(value, dict):
            _no_repeats(str(name).lower() for name in value)
        return {} if value is None else value

    @model_validator(mode="after")
    def _unambiguous(self) -> Self:
        _no_repeats(entry.to for entry in self.allow)
        _no_repeats(entry.credential.env for entry in self.allow if entry.credential)
        return self

    def doors(self) -> list[str]:
        """Every way out, in words."""
        unlisted = {"each task's allow_domains": self.adopt_allow_domains, PACKAGE_SOURCES: self.package_sources}
        return [entry.to for entry in self.allow] + [words for words, is_open in unlisted.items() if is_open]

    def with_sources(self, allow: Iterable[str], hosts: Mapping[str, str], ceiling: "Egress | None") -> "Egress":
        """With what `package_sources` came to. The policy's own entries keep their terms, and so do the ceiling's."""
        stated = {"allow": [{"to": to, "authorised_by": PACKAGE_SOURCES} for to in allow], "hosts": hosts}
        found = parse(Egress, stated, PACKAGE_SOURCES)
        added = [entry for entry in found.allow if not self._governing(entry.destination)]
        if ceiling is None:
            return self.model_copy(update={"allow": (*self.allow, *added), "hosts": found.hosts | self.hosts})
        added = [entry for entry in added if ceiling._governing(entry.destination)]
        return self.model_copy(update={"allow": (*self.allow, *added)}).within(ceiling)

    def entries(self, allow_domains: Iterable[str] = ()) -> tuple[Allowed, ...]:
        """The allow-list of a cell whose task asks for `allow_domains`. The policy's own entries keep their terms."""
        adopted: dict[str, Allowed] = {}
        # On no port may a task reach a pinned address, or a name for which the policy's author set terms.
        guarded = [entry.destination for entry in self.allow if entry.has_terms]
        guarded += [Destination(name, 0) for name in self.hosts]
        for domain in allow_domains if self.adopt_allow_domains else ():
            for text in (f"{domain}:80", f"{domain}:443"):
                try:
                    destination = Destination.parse(text)
                except ValueError as error:
                    raise InputError(
                        f"The task's allow_domains holds {domain!r:.80}, which cannot be adopted: {error}.",
                        "Turn off `egress.adopt_allow_domains`, and list what the task needs in `egress.allow`.",
                    ) from None
                if not self._governing(destination) and not any(
                    destination.covers(kept.pattern) or kept.covers(destination.pattern) for kept in guarded
                ):
                    adopted[str(destination)] = Allowed(to=text, authorised_by="the task's allow_domains")
            if len(adopted) > MAX_ENTRIES:
                raise InputError(f"The task's allow_domains makes more than {MAX_ENTRIES} entries.", "Shorten it.")
        return (*self.allow, *adopted.values())

    def within(self, ceiling: "Egress") -> "Egress":
        """This run's egress under the host's. Limits are lowered; a door that the host does not open is an error."""
        allow = tuple(ceiling._admit(entry) for entry in self.allow)
        for name, address in self.hosts.items():
            if ceiling.hosts.get(name) != address:
                raise _beyond(f"pinning {name} to {address}", "hosts")
        if self.adopt_allow_domains and not ceiling.adopt_allow_domains:
            raise _beyond("adopting a task's allow_domains", "adopt_allow_domains")
        listed = {entry.to for entry in allow}
        for entry in ceiling.allow:
            # A wildcard or an adopted name must not be a way round the terms of one of the host's own entries.
            wide = self._governing(entry.destination)
            if entry.to not in listed and (wide or (self.adopt_allow_domains and entry.has_terms)):
                raise InputError(
                    f"The host policy sets terms for {entry.to}, which {wide.to if wide else 'allow_domains'} covers.",
                    f"Add {entry.to} to this run's `egress.allow` as well, so that those terms apply.",
                )
        lowered = {
            key: min(getattr(self.limits, key), getattr(ceiling.limits, key)) for key in ceiling.limits.model_fields_set
        }
        limits = self.limits.model_copy(update=lowered)
        return self.model_copy(update={"allow": allow, "hosts": dict(ceiling.hosts), "limits": limits})

    def cautions(self) -> list[str]:
        """What a reviewer should know about these exceptions."""
        notes = []
        for entry in self.allow:
            if entry.expires and entry.expires <= datetime.datetime.now(datetime.UTC):
                notes.append(f"{entry.to} expired on {entry.expires:%Y-%m-%d %H:%M %Z} and allows nothing.")
            if entry.destination.wild:
                notes.append(f"{entry.to} is a wildcard: a cell can send data out in the names that it dials.")
            if entry.mode == "raw":
                notes.append(f"{entry.to} is raw: the gateway checks nothing that is sent to it.")
        if self.adopt_allow_domains:
            notes.append("Each task chooses public names of its own, through allow_domains.")
        if self.package_sources:
            notes.append("A package source serves code that anyone can publish, and some take uploads.")
        return notes

    def _governing(self, wanted: Destination) -> Allowed | None:
        """The entry that decides for `wanted`: the exact one before a wildcard."""
        wild = f"*.{wanted.pattern.partition('.')[2]}:{wanted.port}"
        return next((entry for text in (str(wanted), wild) for entry in self.allow if entry.to == text), None)

    def _admit(self, entry: Allowed) -> Allowed:
        host = self._governing(entry.destination)
        if host is None:
            raise _beyond(f"egress to {entry.to}", "allow")
        if host.secret or host.ca_file:
            raise InputError(
                f"The host policy gives {host.to} a `secret` or `ca_file`, which only a run's own policy can supply.",
                "Have the host's operator remove it from host-policy.yaml, and put it in the run's policy.",
            )
        if entry.mode == "raw" and host.mode != "raw":
            raise _beyond(f"`mode: raw` for {entry.to}", "allow")
        return entry.model_copy(
            update={
                "mode": "intercept" if host.mode == "intercept" else entry.mode,
                "expires": min((moment for moment in (entry.expires, host.expires) if moment), default=None),
                "credential": host.credential or entry.credential,
                "authorised_by": host.authorised_by or entry.authorised_by,
                "contact": host.contact or entry.contact,
            }
        )


def _no_repeats(values: Iterable[str]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{value} is given twice")
        seen.add(value)


def _beyond(what: str, key: str) -> InputError:
    return InputError(
        f"The host policy does not permit {what}.",
        f"Remove it from this run's policy, or have the host's operator add it to `egress.{key}` in host-policy.yaml.",
    )
