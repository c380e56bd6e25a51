"""Hosts in network namespaces, on a bridge that has no way out of its sandbox."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

# A sandbox has its own network, mounts and processes. They end with its first process, which
# ends with whoever started it.
SANDBOX = [
    *("setpriv", "--pdeathsig", "KILL"),
    *("unshare", "--net", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"),
]
HUB = "192.0.2.1"


def require_tools():
    if os.geteuid() != 0:
        raise SystemExit("Making network namespaces needs root.")
    if not all(map(shutil.which, ("setpriv", "unshare", "ip", "nft"))):
        raise SystemExit("Install the tools first: apt-get install util-linux iproute2 nftables")


def _run(command):
    subprocess.run(command.split(), check=True)


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @property
    def launcher(self):
        """Runs the rest of a command line here. Each step execs, so signals reach the command."""
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name]
        return ["ip", "netns", "exec", self.name, *named]

    @contextmanager
    def cut_off(self, ports):
        """Silently drops packets, both ways, between this host and those ports of the hub."""
        table, listed = f"cut{self.name}", ", ".join(map(str, ports))
        rules = f"""table ip {table} {{
            chain from_host {{
                type filter hook input priority 0
                ip saddr {self.address} tcp dport {{ {listed} }} drop
            }}
            chain to_host {{
                type filter hook output priority 0
                ip daddr {self.address} tcp sport {{ {listed} }} drop
            }}
        }}
        """
        subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)
        try:
            yield
        finally:
            _run(f"nft delete table ip {table}")


class Network:
    """The sandbox itself is the hub, where the servers listen."""

    def __init__(self):
        if os.getpid() != 1:
            raise SystemExit("This belongs in a sandbox. Run `python -m benchmarks.faults`.")
        self._numbers = count(2)
        _run("mount -t tmpfs tmpfs /run")  # Where `ip netns` keeps its names.
        _run("mount -t tmpfs tmpfs /dev/shm")  # A crashed PostgreSQL leaves files there.
        _run("ip link set lo up")
        # A bridge would otherwise change its hardware address as hosts join.
        _run("ip link add hub address 02:00:00:00:00:01 type bridge")
        _run(f"ip address add {HUB}/24 dev hub")
        _run("ip link set hub up")

    def add_host(self):
        number = next(self._numbers)
        host = Host(f"host{number}", f"192.0.2.{number}")
        _run(f"ip netns add {host.name}")
        _run(f"ip link add {host.name} type veth peer name eth0 netns {host.name}")
        _run(f"ip link set {host.name} master hub up")
        _run(f"ip -n {host.name} address add {host.address}/24 dev eth0")
        _run(f"ip -n {host.name} link set eth0 up")
        return host
