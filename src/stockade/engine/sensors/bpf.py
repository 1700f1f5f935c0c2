"""Enough of eBPF to write a tracing program, load it and read its ring. All of it goes when its descriptors do."""

import contextlib
import ctypes
import enum
import mmap
import os
import struct
from collections.abc import Iterator

from stockade.engine.linux import syscall
from stockade.engine.sensors.calls import IS_ARM
from stockade.engine.sensors.report import text

_BPF = 280 if IS_ARM else 321
_MAP_CREATE, _MAP_LOOKUP, _MAP_UPDATE, _MAP_DELETE, _PROGRAM_LOAD, _RAW_TRACEPOINT_OPEN = 0, 1, 2, 3, 5, 17
_HASH, _RING = 1, 27
_RAW_TRACEPOINT = 17
# The kernel lends its memory-reading helpers only to a program that declares a licence compatible with its own.
_LICENCE = b"Dual MIT/GPL"
_LOG_BYTES = 1 << 20
_SIZES = {1: 0x10, 4: 0x00, 8: 0x18}
_JUMPS = {"==": 0x10, "!=": 0x50, "<=": 0xB0, "&": 0x40}
_OPERATIONS = {"+": 0x00, "-": 0x10, "*": 0x20, "|": 0x40, "&": 0x50, "<<": 0x60, "=": 0xB0}
_BUSY, _DISCARDED = 1 << 31, 1 << 30


class R(enum.Enum):
    """A helper takes A1 to A3, returns RESULT, and keeps only K1 to K4 and STACK."""

    RESULT, A1, A2, A3, A4, A5, K1, K2, K3, K4, STACK = range(11)


class Helper(enum.IntEnum):
    LOOKUP = 1
    CURRENT_TASK = 35
    READ_USER = 112
    READ_KERNEL = 113
    READ_USER_STRING = 114
    READ_KERNEL_STRING = 115
    RESERVE = 131
    SUBMIT = 132


def _bpf(action: str, command: int, form: str, *values: int | bytes) -> int:
    attributes = struct.pack(form, *values)
    return syscall(f"eBPF: {action}", _BPF, command, attributes, len(attributes))


class Table:
    """A map from 32-bit numbers to 64-bit numbers."""

    def __init__(self, entries: int) -> None:
        self.fd = _bpf("make a map", _MAP_CREATE, "4I", _HASH, 4, 8, entries)

    def __setitem__(self, key: int, value: int) -> None:
        self._access(_MAP_UPDATE, key, value)

    def __getitem__(self, key: int) -> int:
        return self._access(_MAP_LOOKUP, key, 0)

    def __delitem__(self, key: int) -> None:
        cell = ctypes.c_uint32(key)
        _bpf("use a map", _MAP_DELETE, "IQ", self.fd, ctypes.addressof(cell))

    def _access(self, command: int, key: int, value: int) -> int:
        cells = ctypes.c_uint32(key), ctypes.c_uint64(value)
        _bpf("use a map", command, "IQQQ", self.fd, *map(ctypes.addressof, cells), 0)
        return cells[1].value

    def close(self) -> None:
        os.close(self.fd)


class Ring:
    def __init__(self, size: int) -> None:
        self.fd = _bpf("make a ring", _MAP_CREATE, "4I", _RING, 0, 0, size)
        self._size = size
        self._consumer = mmap.mmap(self.fd, mmap.PAGESIZE)
        # The kernel shows the data twice over, so that a record which wraps round reads as one piece.
        self._producer = mmap.mmap(self.fd, mmap.PAGESIZE + 2 * size, prot=mmap.PROT_READ, offset=mmap.PAGESIZE)

    def records(self) -> Iterator[bytes]:
        # A view of whole words reads and writes each position in one piece, as the kernel needs.
        with memoryview(self._consumer).cast("Q") as read, memoryview(self._producer).cast("Q") as written:
            end = written[0]
            while (position := read[0]) < end:
                start = mmap.PAGESIZE + position % self._size
                header = written[start // 8] & 0xFFFFFFFF
                if header & _BUSY:
                    return
                length = header & ~_DISCARDED
                record = self._producer[start + 8 : start + 8 + length]
                read[0] = position + (length + 15 & ~7)
                if not header & _DISCARDED:
                    yield record

    def close(self) -> None:
        self._consumer.close()
        self._producer.close()
        os.close(self.fd)


class Program:
    """Each method appends an instruction."""

    def __init__(self) -> None:
        self._code: list[tuple[int, int, int, int | str, int]] = []
        self._labels: dict[str, int] = {}

    def compute(self, target: R, operation: str, value: R | int) -> None:
        if isinstance(value, R):
            self._code.append((0x0F | _OPERATIONS[operation], target.value, value.value, 0, 0))
        else:
            self._code.append((0x07 | _OPERATIONS[operation], target.value, 0, 0, value))

    def set(self, target: R, value: R | int, plus: int = 0) -> None:
        self.compute(target, "=", value)
        if plus:
            self.compute(target, "+", plus)

    def set_map(self, target: R, fd: int) -> None:
        self._code += [(0x18, target.value, 1, 0, fd), (0, 0, 0, 0, 0)]

    def load(self, target: R, base: R, offset: int, size: int = 8) -> None:
        self._code.append((0x61 | _SIZES[size], target.value, base.value, offset, 0))

    def store(self, base: R, offset: int, value: R | int, size: int = 8) -> None:
        if isinstance(value, R):
            self._code.append((0x63 | _SIZES[size], base.value, value.value, offset, 0))
        else:
            self._code.append((0x62 | _SIZES[size], base.value, 0, offset, value))

    def add_atomically(self, base: R, value: R) -> None:
        self._code.append((0xDB, base.value, value.value, 0, 0))

    def jump_if(self, left: R, comparison: str, right: R | int, label: str) -> None:
        if isinstance(right, R):
            self._code.append((0x0D | _JUMPS[comparison], left.value, right.value, label, 0))
        else:
            self._code.append((0x05 | _JUMPS[comparison], left.value, 0, label, right))

    def jump_if_low_half(self, left: R, value: int, label: str) -> None:
        """If the low 32 bits are these."""
        self._code.append((0x06 | _JUMPS["=="], left.value, 0, label, value - (value >> 31 << 32)))

    def jump(self, label: str) -> None:
        self._code.append((0x05, 0, 0, label, 0))

    def label(self, name: str) -> None:
        self._labels[name] = len(self._code)

    def call(self, helper: Helper) -> None:
        self._code.append((0x85, 0, 0, 0, helper))

    def finish(self) -> None:
        self.set(R.RESULT, 0)
        self._code.append((0x95, 0, 0, 0, 0))

    def attach(self, tracepoint: str) -> int:
        """Run at a tracepoint for as long as the returned descriptor is open."""
        code = b"".join(
            struct.pack("<BBhi", operation, source << 4 | target, self._offset(offset, at), value)
            for at, (operation, target, source, offset, value) in enumerate(self._code)
        )
        try:
            program = _load(code, None)
        except OSError as error:
            # Logging slows the kernel's verifier, so it is asked for its reason only after a refusal.
            log = ctypes.create_string_buffer(_LOG_BYTES)
            with contextlib.suppress(OSError):
                os.close(_load(code, log))
            reason = "; ".join(text(log.value).splitlines()[-2:])
            raise OSError(error.errno, f"{error.strerror} ({tracepoint}) {reason}".strip()) from None
        try:
            name = ctypes.create_string_buffer(tracepoint.encode())
            return _bpf(f"attach to {tracepoint}", _RAW_TRACEPOINT_OPEN, "QI", ctypes.addressof(name), program)
        finally:
            os.close(program)

    def _offset(self, offset: int | str, at: int) -> int:
        return self._labels[offset] - at - 1 if isinstance(offset, str) else offset


def _load(code: bytes, log: "ctypes.Array[ctypes.c_char] | None") -> int:
    buffers = [ctypes.create_string_buffer(data) for data in (code, _LICENCE)]
    logging = (1, len(log), ctypes.addressof(log)) if log else (0, 0, 0)
    fields = (_RAW_TRACEPOINT, len(code) // 8, *map(ctypes.addressof, buffers), *logging)
    return _bpf("load a program", _PROGRAM_LOAD, "IIQQIIQ8x16s", *fields, b"stockade")
