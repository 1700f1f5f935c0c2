"""The guest's one link: a tap in the cell's outer network namespace."""

import fcntl
import os
import struct

from stockade.cell.microvm.hypervisor import TAP
from stockade.engine.linux import in_network

_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_TAP_WITH_VIRTIO_HEADER = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR


def open_tap(namespace: int, owner: int) -> int:
    """A descriptor attached to the tap, which is made if need be and lasts as long as its namespace."""

    def attach() -> int:
        with open("/dev/net/tun", "r+b", buffering=0) as tap:
            fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), _TAP_WITH_VIRTIO_HEADER))
            fcntl.ioctl(tap, _TUNSETOWNER, owner)
            fcntl.ioctl(tap, _TUNSETPERSIST, 1)
            return os.dup(tap.fileno())

    return in_network(namespace, attach)
