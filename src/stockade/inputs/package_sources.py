"""Asks this host's apt, pip, npm and go where they get packages, for `egress.package_sources`."""

import contextlib
import functools
import re
import shutil
import socket
import ssl
import subprocess
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from urllib.parse import SplitResult, urljoin, urlsplit

from stockade.inputs.images.tools import say
from stockade.spec.addresses import is_global_unicast
from stockade.spec.names import host_name
from stockade.spec.policy.policy_files import PackageSources
from stockade.tools.tree import host_authorities

_ADDRESS = re.compile(r"https?://[^\s'\",|()]+")
_PIP = (sys.executable, "-m", "pip")
_QUESTIONS = {
    "apt": ("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"),
    "PIP_INDEX_URL": (*_PIP, "install", "--help"),  # which alone tells the default
    "PIP_EXTRA_INDEX_URL": (*_PIP, "config", "list"),
    "NPM_CONFIG_REGISTRY": ("npm", "config", "get", "registry"),
    "GOPROXY": ("go", "env", "GOPROXY"),
}
_ANSWERS = {"PIP_INDEX_URL": r"--index-url .*?\(default(.*?)\)", "PIP_EXTRA_INDEX_URL": r"extra-index-url='(.*?)'"}


@functools.cache
def host_package_sources() -> PackageSources:
    """It takes a second or so, and only once."""
    with ThreadPoolExecutor() as threads:
        settings = dict(zip(_QUESTIONS, threads.map(_ask, _QUESTIONS), strict=True))
    downloads = [link for index in settings["PIP_INDEX_URL"] for link in _download_link(index)]
    sources = sources_at([*settings.pop("apt", []), *downloads], settings)
    announce(sources)
    return sources


def announce(sources: PackageSources) -> None:
    say(f"This host's package sources: {', '.join(sources.allow) or 'none were found'}.")


def sources_at(addresses: Iterable[str], variables: Mapping[str, list[str]]) -> PackageSources:
    """`variables` tell a package manager where to go. Their addresses are allowed too."""
    allow: dict[str, None] = {}
    hosts: dict[str, str] = {}

    def admit(address: str) -> str | None:
        """The address as a cell must write it."""
        try:
            url = urlsplit(address)
            name, port = _name_in_cell(url), url.port or {"http": 80, "https": 443}[url.scheme]
            answers = [
                ip_address(each[4][0]) for each in socket.getaddrinfo(url.hostname, port, type=socket.SOCK_STREAM)
            ]
        except (OSError, ValueError):
            return None
        answers.sort(key=lambda answer: answer.version)
        if not name or url.username or any(answer.is_link_local for answer in answers):
            why = "needs a password, which is never passed on" if url.username else "has no name that can be allowed"
            say(f"Warning: the package source {url.hostname} is left out, since it {why}.")
            return None
        # An image's apt may ask by http what this host asks by https.
        allow.update(dict.fromkeys(f"{name}:{each}" for each in ([port] if url.port else [80, 443])))
        if name != url.hostname or not all(map(is_global_unicast, answers)):
            hosts[name] = str(answers[0])
        return url._replace(netloc=name + (f":{url.port}" if url.port else "")).geturl()

    for address in {urlsplit(address).netloc: address for address in addresses}.values():
        admit(address)
    told = {name: list(filter(None, map(admit, values))) for name, values in variables.items()}
    environment = {name: ("," if name == "GOPROXY" else " ").join(values) for name, values in told.items() if values}
    indexes = [urlsplit(index) for name, values in told.items() if name.startswith("PIP_") for index in values]
    if plain := [index.netloc for index in indexes if index.scheme == "http"]:
        environment["PIP_TRUSTED_HOST"] = " ".join(plain)
    if index := environment.get("PIP_INDEX_URL"):
        environment["UV_DEFAULT_INDEX"] = index
    return PackageSources(allow=tuple(allow), hosts=hosts, environment=environment)


def _name_in_cell(url: SplitResult) -> str | None:
    """A cell reaches only names, and its `localhost` is its own. So a plain-http cache at a number is given one."""
    host = url.hostname or ""
    if host != "localhost" and host_name(host):
        return host
    return f"at-{re.sub('[.:]', '-', host)}.package-source.internal" if url.scheme == "http" else None


def _ask(question: str) -> list[str]:
    program, *arguments = _QUESTIONS[question]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        said = subprocess.run(
            [shutil.which(program) or program, *arguments],
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=60, cwd="/",
        ).stdout  # fmt: skip
        if question in _ANSWERS:
            said = " ".join(re.findall(_ANSWERS[question], said, re.DOTALL)[-1:]).replace("\\n", " ")
        if question == "PIP_INDEX_URL":
            said = "".join(said.split())  # the help is wrapped
        return _ADDRESS.findall(said)
    return []


def _download_link(index: str) -> list[str]:
    """An index may keep its files on another host, which only its pages tell."""
    import httpx

    with contextlib.suppress(httpx.HTTPError, httpx.InvalidURL):
        trust = ssl.create_default_context(cafile=host_authorities())
        page = httpx.get(f"{index.rstrip('/')}/pip/", verify=trust, follow_redirects=True, timeout=10)
        links = re.findall(r'href="([^"]+\.whl)', page.text)[-1:]
        return [str(page.url), *(urljoin(str(page.url), link) for link in links)]
    return []
