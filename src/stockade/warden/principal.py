"""Who is asking. The warden decides by this alone, however the caller reached it."""

import socket
import struct
from dataclasses import dataclass

from stockade.errors import InputError


@dataclass(frozen=True)
class Principal:
    uid: int
    pid: int  # for the evidence
    is_remote: bool = False  # by its own word, which gains it nothing

    @classmethod
    def of_peer(cls, connected: socket.socket) -> "Principal":
        """The kernel's word on who holds the other end of a Unix socket."""
        pid, uid, _ = struct.unpack("iII", connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return cls(uid, pid)

    @property
    def is_root(self) -> bool:
        return self.uid == 0

    def may_use(self, owner: int) -> bool:
        return self.is_root or self.uid == owner

    def require_root(self, action: str) -> None:
        if not self.is_root:
            raise InputError(f"Only root may {action}.", "Run the command with sudo.")
