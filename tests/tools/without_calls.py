"""Runs a command as on a kernel that lacks some system calls.

usage: without_calls.py landlock|namespaces[,...] COMMAND [ARG]...
"""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE, CLONE = {"x86_64": (272, 56), "aarch64": (97, 220)}[platform.machine()]
CLONE3 = 435
LANDLOCK_CREATE_RULESET = 444
NEW_NAMESPACES = 0x7E020000

# The instructions and results of a seccomp filter; see seccomp(2).
LOAD, JUMP_IF_EQUAL, JUMP_IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
CALL_NUMBER, FIRST_ARGUMENT = 0, 16
ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2

Instruction = tuple[int, int, int, int]


def refuse(call: int, error: int) -> list[Instruction]:
    return [(JUMP_IF_EQUAL, 0, 1, call), (RETURN, 0, 0, FAIL_WITH | error)]


def instructions(lacking: list[str]) -> list[Instruction]:
    program: list[Instruction] = [(LOAD, 0, 0, CALL_NUMBER)]
    if "landlock" in lacking:
        program += refuse(LANDLOCK_CREATE_RULESET, errno.ENOSYS)
    if "namespaces" in lacking:
        # A container's default profile does the same. A filter cannot read the flags of clone3.
        program += refuse(UNSHARE, errno.EPERM) + refuse(CLONE3, errno.ENOSYS)
        program += [
            (JUMP_IF_EQUAL, 0, 3, CLONE),
            (LOAD, 0, 0, FIRST_ARGUMENT),
            (JUMP_IF_ANY_BIT, 0, 1, NEW_NAMESPACES),
            (RETURN, 0, 0, FAIL_WITH | errno.EPERM),
        ]
    return [*program, (RETURN, 0, 0, ALLOW)]


def main() -> None:
    program = instructions(sys.argv[1].split(","))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0):
        sys.exit(f"cannot install the filter: {os.strerror(ctypes.get_errno())}")
    os.execv(sys.argv[2], sys.argv[2:])


main()
