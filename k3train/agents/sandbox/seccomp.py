"""A filter of system calls, as the program in classic BPF that bubblewrap loads.

It refuses those that hold memory which no process is charged for, the kernel's keyrings, and every kind of
socket that a network namespace does not confine, such as a virtual machine's to its host.
"""

import errno
import platform
import socket
import struct

from k3train.agents.sandbox.base import SandboxUnavailable

# The kernel's name for each architecture; its number for `socket`; and those for memfd_create, memfd_secret,
# shmget, semget, msgget, mq_open, io_uring_setup, bpf, add_key, request_key and keyctl.
_MACHINES = {
    "x86_64": (0xC000003E, 41, (319, 447, 29, 64, 68, 240, 425, 321, 248, 249, 250)),
    "aarch64": (0xC00000B7, 198, (279, 447, 194, 190, 186, 180, 425, 280, 217, 218, 219)),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x50000 | errno.EPERM)
# From here up are the calls of x32, which has the same name as x86-64.
_X32 = 0x40000000


def program(gpu: bool = False) -> bytes:
    """CUDA's driver is reported not to start without memfd_create."""
    if platform.machine() not in _MACHINES:
        raise SandboxUnavailable(f"The bubblewrap sandbox runs only on {' and '.join(_MACHINES)}.")
    architecture, make_socket, refused = _MACHINES[platform.machine()]
    # An instruction is its code, how many to skip if true and if false, and its value.
    lines = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), _REFUSE]
    lines += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), _REFUSE]
    for number in refused[1:] if gpu else refused:
        lines += [(_IF_EQUAL, 0, 1, number), _REFUSE]
    lines += [(_IF_EQUAL, 1, 0, make_socket), _ALLOW, (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    for family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6):
        lines += [(_IF_EQUAL, 0, 1, family), _ALLOW]
    return b"".join(struct.pack("HBBI", *line) for line in [*lines, _REFUSE])
