"""Before TensorFlow opens its port, the hosts meet on it to learn each other's source addresses.

The list of hosts does not tell them: a name may resolve only later, and a host with several
interfaces may call from another address than the one that it is called at. So each host calls
every other at its listed address, and believes only what it is told there.
"""

from __future__ import annotations

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Sequence

from towers.cluster.port_filter import Address, address_of
from towers.errors import TrainingError, UserError

_HELLO = "towergrad"
_LONGEST_LINE = 4096
_SECONDS_TO_ANSWER, _SECONDS_BETWEEN_CALLS = 10.0, 0.1


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def sources_of_others(addresses: Sequence[str], index: int, timeout: float) -> set[Address]:
    """Returns once this host and each of the others have asked each other."""
    deadline, told = time.monotonic() + timeout, dict[int, set[Address]]()
    missing = [other for other in range(len(addresses)) if other != index]
    with _Desk(addresses, index, timeout) as desk:
        threading.Thread(target=desk.serve_forever, args=(0.02,), daemon=True).start()
        try:
            while missing and time.monotonic() < deadline:
                for other in missing:
                    if other not in told and (left := deadline - time.monotonic()) > 0:
                        with contextlib.suppress(OSError, ValueError):  # It is not there yet.
                            told[other] = _ask(addresses[other], index, left)
                time.sleep(_SECONDS_BETWEEN_CALLS)
                missing = [n for n in missing if not desk.callers[n] & told.get(n, set())]
        finally:
            desk.shutdown()
    if missing:
        reasons = [f"  {addresses[n]} {_why_missing(n in told, desk.callers[n])}" for n in missing]
        head = "Another host died, never arrived, or kept this one waiting past --timeout"
        advice = "See what the other hosts printed, then start the job again on all of them."
        raise TrainingError("\n".join([f"{head} ({timeout:g} s):", *reasons, advice]))
    return set().union(*told.values())


def _why_missing(has_answered: bool, called_from: set[Address]) -> str:
    if not has_answered:
        return "did not answer. Check that its name resolves, and that no firewall blocks its port."
    if not called_from:
        return "answered, but did not call. Check that it can resolve and reach this host."
    return (
        f"seems to call from {min(map(str, called_from))}, which is not its own address. Others "
        "could call from there too, so connect the hosts without a proxy or address translation."
    )


def _ask(address: str, index: int, seconds: float) -> set[Address]:
    with (
        socket.create_connection(host_and_port(address), min(seconds, _SECONDS_TO_ANSWER)) as call,
        call.makefile("rb") as answer,
    ):
        called = call.getpeername()[0]
        call.sendall(f"{_HELLO} {index}\n".encode())
        sources = {address_of(each) for each in (called, *_words(answer.readline(_LONGEST_LINE)))}
        call.sendall(f"{_HELLO}\n".encode())
    return sources


def _words(line: bytes) -> list[str]:
    hello, *words = line.decode().split()
    if hello != _HELLO or not line.endswith(b"\n"):
        raise ValueError("This is no greeting.")
    return words


def _own_sources(address: str) -> set[str]:
    """Those from which this machine calls `address`. Connecting a UDP socket sends nothing."""
    sources = set()
    for family, kind, _, _, to in socket.getaddrinfo(
        *host_and_port(address), type=socket.SOCK_DGRAM
    ):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:  # No route.
            probe.connect(to)
            sources.add(probe.getsockname()[0])
    return sources


class _Desk(socketserver.ThreadingTCPServer):
    """Answers anyone, since it tells only this host's addresses and admits nobody."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, addresses: Sequence[str], index: int, timeout: float) -> None:
        self.addresses, self.patience = addresses, timeout
        self.callers: list[set[Address]] = [set() for _ in addresses]  # By who they say they are.
        self.address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        try:
            super().__init__(("", host_and_port(addresses[index])[1]), _Answer)
        except (OSError, OverflowError) as error:
            raise UserError(
                f"Cannot listen at {addresses[index]} ({error}). Is that port in use?"
            ) from None

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()


class _Answer(socketserver.StreamRequestHandler):
    server: _Desk

    def handle(self) -> None:
        self.connection.settimeout(self.server.patience)
        # The caller may be a stranger, TensorFlow, or a host whose name does not resolve yet.
        with contextlib.suppress(OSError, ValueError, IndexError):
            [caller] = map(int, _words(self.rfile.readline(_LONGEST_LINE)))
            sources = _own_sources(self.server.addresses[caller])
            self.wfile.write(f"{_HELLO} {' '.join(sources)}\n".encode())
            _words(self.rfile.readline(_LONGEST_LINE))  # It has the answer, and will not ask again.
            self.server.callers[caller].add(address_of(self.client_address[0]))
