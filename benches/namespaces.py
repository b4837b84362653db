"""Hosts on one machine, as network namespaces on a bridge. It needs root and iproute2."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

DEADLINE_SECONDS = 300

Hosts = Sequence[tuple[str, str]]


def ip(*words: object) -> None:
    subprocess.run(["ip", *map(str, words)], check=True, timeout=DEADLINE_SECONDS)


@contextmanager
def network(count: int) -> Iterator[tuple[str, Hosts]]:
    """Makes a switch and some hosts with no way out. Gives the switch's namespace, and each host's with its address."""
    switch = f"epochflow-{os.getpid()}-switch"
    hosts = [(f"epochflow-{os.getpid()}-{index}", f"192.0.2.{index + 1}") for index in range(count)]
    with ExitStack() as stack:
        for name in [switch, *(name for name, _ in hosts)]:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", switch, "link", "add", "bridge", "up", "type", "bridge")
        for index, (host, address) in enumerate(hosts):
            ip("-n", switch, "link", "add", f"port{index}", "type", "veth", "peer", "name", "eth0", "netns", host)
            ip("-n", switch, "link", "set", f"port{index}", "master", "bridge", "up")
            ip("-n", host, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ["lo", "eth0"]:
                ip("-n", host, "link", "set", device, "up")
        yield switch, hosts
