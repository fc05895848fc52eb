"""Machines that are network namespaces, with links that can be cut. Run it under `own_network`."""

import subprocess
from pathlib import Path

from tests.jobs import wait_until

ETCD, CLIENT = "10.9.0.1", "10.9.0.2"  # both in this process's own namespace, which routes


def _run(*command, text=None):
    subprocess.run(command, input=text, text=True, check=True)


def _ip(prefix, *lines):
    _run(*prefix, "ip", "-batch", "-", text="\n".join(lines))


class Network:
    def __init__(self):
        interfaces = Path("/proc/net/route").read_text().splitlines()[1:]
        assert not interfaces, "this must be a network of the test's own"
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        _ip((), f"address add {ETCD}/32 dev lo", f"address add {CLIENT}/32 dev lo")
        self._holders = []

    def add_machine(self):
        """Returns its address, and the prefix of a command that is to run on it."""
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self._holders.append(holder)
        own = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own)
        number, prefix = len(self._holders), ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        router, address, link = f"10.9.{number}.1", f"10.9.{number}.2", f"link{number}"
        _ip(
            (),
            f"link add name {link} type veth peer name eth0 netns {holder.pid}",
            f"address add {router}/24 dev {link}",
            f"link set {link} up",
            f"route add {address}/32 dev {link} src {CLIENT}",
        )
        _ip(
            prefix,
            f"address add {address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
            f"route add default via {router}",
        )
        return address, prefix

    def cut(self, pairs):
        """Drops the packets from the first address of each pair to the second, without a word."""
        rules = "".join(f"ip saddr {a} ip daddr {b} drop;" for a, b in pairs)
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {rules} }};"
            for hook in ("prerouting", "postrouting")
        )
        _run("nft", "-f", "-", text=f"table ip cuts {{ {chains} }}\n")

    def heal(self):
        _run("nft", "flush", "ruleset")

    def close(self):
        for holder in self._holders:
            holder.communicate()
