"""Leaves this process, and all that it starts from then on, with loopback as its only network."""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def keep_only_loopback():
    """Call it before any thread starts: a thread stays in the namespace it was born in."""
    user, group = os.geteuid(), os.getegid()
    # Only root may make a network namespace without a user namespace around it.
    flags = _CLONE_NEWNET | (_CLONE_NEWUSER if user else 0)
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        sys.exit(
            f"No network namespace could be made ({os.strerror(ctypes.get_errno())}), and some "
            "peers send telemetry, so none was run. Allow user namespaces, or run this as root."
        )
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
