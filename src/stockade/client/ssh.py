"""One host over SSH, by the system's own `ssh` and the user's own configuration."""

import os
import shlex
from dataclasses import dataclass

from stockade.client.remote import RELAY, Remote, lease_seconds
from stockade.errors import HostError
from stockade.spec.hosts import SshAddress
from stockade.wire.version import UPGRADE_WARDEN

# These beat the user's configuration. The host may fall, so nothing that leads back here is lent to it.
_OPTIONS = (
    "StrictHostKeyChecking=yes",
    "NoHostAuthenticationForLocalhost=no",
    "BatchMode=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ClearAllForwardings=yes",
    "Tunnel=no",
    "GSSAPIDelegateCredentials=no",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "RequestTTY=no",
    "ControlMaster=no",  # it uses a master that is up, but is killed at its end and so must not become one
    "LogLevel=ERROR",
    "ConnectTimeout=20",
)
# No option takes back a `SendEnv *`, so what it would send is left out here.
_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "SSH_AUTH_SOCK", "KRB5CCNAME", "XDG_RUNTIME_DIR")


@dataclass(frozen=True)
class SshHost(Remote):
    address: SshAddress

    async def command(self) -> list[str]:
        # If this process is killed while the link is cut, these alone end `ssh`.
        options = [*_OPTIONS, f"ServerAliveInterval={round(lease_seconds())}", "ServerAliveCountMax=2"]
        return ["ssh", *(f"-o{option}" for option in options), *self._destination(), *RELAY]

    def environment(self) -> dict[str, str]:
        return {name: os.environ[name] for name in _VARIABLES if name in os.environ}

    def failure(self, status: int, said: str) -> HostError:
        by_hand = shlex.join(["ssh", *(word for word in self._destination() if word != "--")])
        if "--stdio" in said and status == 2:
            return HostError(f"The Stockade on {self.name} is too old to take other machines' runs.", UPGRADE_WARDEN)
        if status == 127:
            fix = "Install Stockade there, on the PATH that sshd gives, or name its path in a forced command."
        elif "HOST IDENTIFICATION HAS CHANGED" in said:
            said, fix = "its SSH host key has changed.", f"Find out why before you go on. `{by_hand}` says more."
        elif "Host key verification failed" in said:
            fix = f"Run `{by_hand}` once, and check the key's fingerprint before you accept it."
        else:
            fix = f"See that `{by_hand}` logs in without a prompt. A key with a passphrase must be in ssh-agent."
        return HostError(f"Cannot reach {self.name}: {said or f'ssh ended with status {status}.'}", fix)

    def _destination(self) -> list[str]:
        user, port = self.address.user, self.address.port
        return [
            *(["-l", user] if user else []),
            *(["-p", str(port)] if port else []),
            "--",
            self.address.host.strip("[]"),
        ]
