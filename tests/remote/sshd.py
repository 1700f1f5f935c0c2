"""A real sshd in a network namespace of its own, joined by one link to another in which `ssh` runs.

This machine's own network, accounts and SSH configuration are left as they are.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from stockade.spec.home import Home
from tests.wardens import TOOLS_HOME, wait_until

UNPACKED = Path("/var/tmp/stockade-tests-sshd")
HOST_ADDRESS, CLIENT_ADDRESS = "10.77.0.1", "10.77.0.2"
PORT, DELAYED_PORT, ROUND_TRIP_S = 22, 2250, 0.05
MEMBER, MEMBER_ID = "member", 61777
_IP = str(TOOLS_HOME.tools_bin / "ip")


def unpack_sshd() -> Path:
    """Not installed, since Debian would then start it at the next boot."""
    if not UNPACKED.exists():
        with tempfile.TemporaryDirectory(dir=UNPACKED.parent) as folder:
            download = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", "download", "openssh-server", "libwrap0"]
            if subprocess.run(download, cwd=folder).returncode:
                subprocess.run(["apt-get", "-qq", "update"], check=True)
                subprocess.run(download, cwd=folder, check=True)
            subprocess.run([*download[:-2], "libwtmpdb0"], cwd=folder, capture_output=True)  # from Debian 13 on
            for package in Path(folder).glob("*.deb"):
                subprocess.run(["dpkg-deb", "-x", package, f"{folder}/tree"], check=True)
            with contextlib.suppress(OSError):  # another worker was first
                os.rename(f"{folder}/tree", UNPACKED)
    return UNPACKED


@dataclass
class Sshd:
    """`folder/bin` holds an `ssh` that runs the real one at the link's near end, with `folder/config`."""

    folder: Path
    home: Home
    host_network: str
    client_network: str
    url: str = "ssh://root@far"  # its key has a forced command

    @property
    def on_host(self):
        return ["nsenter", f"--net={self.host_network}"]

    def variables(self, state: Path):
        """For a client that has no home, no tools and no warden of its own."""
        return {
            "STOCKADE_HOST": self.url,
            "STOCKADE_HOME": str(state / "no-home"),
            "XDG_STATE_HOME": str(state),
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
        }

    @contextlib.contextmanager
    def cut(self):
        """Packets are lost without a word, so neither end's connection closes."""
        self._neighbours("02:00:00:00:00:99", "02:00:00:00:00:99")
        try:
            yield
        finally:
            self._neighbours("02:00:00:00:00:01", "02:00:00:00:00:02")

    def _neighbours(self, host, client):
        _ip(self.client_network, f"neighbour replace {HOST_ADDRESS} lladdr {host} dev near nud permanent")
        _ip(self.host_network, f"neighbour replace {CLIENT_ADDRESS} lladdr {client} dev far nud permanent")


def _ip(network, *lines):
    subprocess.run(["nsenter", f"--net={network}", _IP, "-batch", "-"], input="\n".join(lines), text=True, check=True)


@contextlib.contextmanager
def _process(argv, **options):
    """It ends with this one, however that ends."""
    with subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *argv], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def _network():
    with _process(["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield f"/proc/{holder.pid}/ns/net"


def _write_files(folder, home, client_network):
    for name in ("host_key", "forced", "free"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    public = {name: (folder / f"{name}.pub").read_text() for name in ("host_key", "forced", "free")}
    far = folder / "far-bin"
    command = f"{sys.executable} -P -m stockade"
    scripts = {
        far / "stockade": f'env 2>/dev/null >~/environment\nSTOCKADE_HOME={home.path} exec {command} "$@"',
        folder / "bin/ssh": f'exec nsenter --net={client_network} {shutil.which("ssh")} -F {folder}/config "$@"',
    }
    for path, line in scripts.items():
        path.parent.mkdir()
        path.write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)
    helpers = {"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"}
    files = {
        "authorized_keys": f'restrict,command="{far}/stockade serve --stdio" {public["forced"]}{public["free"]}',
        "known_hosts": f"far {public['host_key']}",
        "passwd": f"root:*:0:0::{folder}/account:/bin/sh\nsshd:*:61776:65534::/run/sshd:/bin/false\n"
        f"{MEMBER}:*:{MEMBER_ID}:{MEMBER_ID}::{folder}/account:/bin/sh\n",
        "sshd_config": f"ListenAddress {HOST_ADDRESS}:{PORT}\nHostKey {folder}/host_key\nPidFile none\nUsePAM no\n"
        f"AuthorizedKeysFile {folder}/authorized_keys\nStrictModes no\nPasswordAuthentication no\nAcceptEnv *\n"
        f"SetEnv PATH={far}:/usr/bin:/bin\n"
        + "".join(f"{key} {path}\n" for key, name in helpers.items() for path in UNPACKED.rglob(name)),
        # As careless as a user's may be. Stockade must not take these up.
        "config": f"Host free\n  IdentityFile {folder}/free\nHost !free *\n  IdentityFile {folder}/forced\n"
        "Host stranger\n  HostKeyAlias stranger\n"
        f"Host *\n  HostName {HOST_ADDRESS}\n  HostKeyAlias far\n  UserKnownHostsFile {folder}/known_hosts\n"
        "  GlobalKnownHostsFile /dev/null\n  IdentitiesOnly yes\n"
        "  StrictHostKeyChecking no\n  ForwardAgent yes\n  SendEnv *_API_KEY\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "account").mkdir()


@contextlib.contextmanager
def running_sshd(home: Home):
    """Its logins reach whichever warden serves `home`. DELAYED_PORT leads there too, a round trip further away."""
    libraries = ":".join({str(path.parent) for path in unpack_sshd().rglob("lib*.so.*")})
    Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stockade-sshd-", dir="/var/tmp")))
        folder.chmod(0o755)
        sshd = Sshd(folder, home, stack.enter_context(_network()), stack.enter_context(_network()))
        _write_files(folder, home, sshd.client_network)
        pair = (
            f"far address 02:00:00:00:00:01 type veth peer near address 02:00:00:00:00:02 netns {sshd.client_network}"
        )
        _ip(sshd.host_network, f"link add {pair}", f"address add {HOST_ADDRESS}/24 dev far", "link set far up")
        _ip(sshd.host_network, "link set lo up")
        _ip(sshd.client_network, f"address add {CLIENT_ADDRESS}/24 dev near", "link set near up")
        start = f"mount --bind {folder}/passwd /etc/passwd && exec {UNPACKED}/usr/sbin/sshd -De -f {folder}/sshd_config"
        log = stack.enter_context((folder / "log").open("w"))
        environment = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": libraries}
        argv = [*sshd.on_host, "unshare", "--mount", "sh", "-c", start]
        server = stack.enter_context(_process(argv, stderr=log, env=environment))
        delay = [Path(__file__).with_name("delay.py"), HOST_ADDRESS, DELAYED_PORT, PORT, ROUND_TRIP_S / 2]
        line = stack.enter_context(_process([*sshd.on_host, sys.executable, *map(str, delay)], stdout=subprocess.PIPE))
        assert line.stdout.readline()
        wait_until(lambda: "listening" in (folder / "log").read_text() or server.poll() is not None, what="sshd")
        assert server.poll() is None, (folder / "log").read_text()
        yield sshd
