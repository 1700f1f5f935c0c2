"""Runs in the tools' tree, whose libseccomp may not load beside the host's libc. JSON rules in, a BPF program out."""

import ctypes
import json
import os
import sys

_ALLOW, _ERRNO, _KILL_PROCESS = 0x7FFF0000, 0x00050000, 0x80000000
_FOREIGN_ARCHITECTURE_ACTION, _UNKNOWN_CALL = 2, -1


class _Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


def _check(result: int, action: str) -> None:
    if result:
        sys.exit(f"{action}: {os.strerror(-result)}")


def main() -> None:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    _check(library.seccomp_attr_set(context, _FOREIGN_ARCHITECTURE_ACTION, ctypes.c_uint(_KILL_PROCESS)), "attributes")
    for call, error, comparison in json.load(sys.stdin):
        if (number := library.seccomp_syscall_resolve_name(call.encode())) == _UNKNOWN_CALL:
            sys.exit(f"there is no system call named {call}")
        count, array = (1, ctypes.byref(_Comparison(*comparison))) if comparison else (0, None)
        _check(library.seccomp_rule_add_array(context, _ERRNO | error, number, count, array), call)
    _check(library.seccomp_export_bpf(context, sys.stdout.fileno()), "export")


if __name__ == "__main__":
    main()
