"""Keeps a port that a library opens on every interface to some source addresses.

Linux runs a socket's filter, a classic BPF program, on each packet. That needs no privilege.
"""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import socket
import struct
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_Instruction = tuple[int, int, int, int]  # The code, how far to jump if true and if false, a value.

_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _JUMP, _IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x05, 0x15, 0x06
_IP_HEADER = 0xFFF00000  # SKF_NET_OFF. Plain offsets count from the TCP header.
_PASS, _DROP = (_RETURN, 0, 0, 0xFFFFFFFF), (_RETURN, 0, 0, 0)
_FIRST_SOCKET = (_RETURN, 0, 0, 0)


def address_of(text: str) -> Address:
    """As a packet carries it: without a zone, and `::ffff:10.0.0.1` as IPv4."""
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


@contextlib.contextmanager
def only_from(sources: Collection[Address], port: int) -> Iterator[None]:
    """Listen on `port` within this, with SO_REUSEPORT. Raises OSError if it cannot be restricted.

    The new socket has no filter at first. So sockets that drop everything hold the port until it
    has one, and the kernel is told to hand them all that arrives.
    """
    if sys.platform != "linux":
        raise OSError("only Linux has socket filters")
    program = _program(sources)
    with socket.socket() as trial:  # One that is too long must fail before the port is open.
        _attach(trial, _SO_ATTACH_FILTER, program)
    families = [socket.AF_INET, *[socket.AF_INET6] * socket.has_dualstack_ipv6()]
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket(family)) for family in families]
        for holder in holders:
            _hold(holder, port)
        # A sandbox may accept a filter and never run it.
        with contextlib.suppress(TimeoutError), socket.create_connection(("127.0.0.1", port), 0.1):
            raise OSError("this kernel ignores socket filters")
        yield
        held = {holder.fileno() for holder in holders}
        opened = [each for each in _descriptors() if each not in held and _listens(each, port)]
        if not opened:
            raise OSError("its socket is not in /proc/self/fd")
        for descriptor in opened:
            with _borrowed(descriptor) as listener:
                _attach(listener, _SO_ATTACH_FILTER, program)


def _hold(holder: socket.socket, port: int) -> None:
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if holder.family == socket.AF_INET6:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    _attach(holder, _SO_ATTACH_FILTER, [_DROP])
    holder.bind(("", port))
    holder.listen()
    _attach(holder, _SO_ATTACH_REUSEPORT_CBPF, [_FIRST_SOCKET])


def _descriptors() -> list[int]:
    return [int(link.name) for link in Path("/proc/self/fd").glob("*")]


def _listens(descriptor: int, port: int) -> bool:
    # Most descriptors are no sockets, and raise at the first question.
    with contextlib.suppress(OSError), _borrowed(descriptor) as each:
        is_listening = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return bool(is_listening) and each.getsockname()[1:2] == (port,)
    return False


@contextlib.contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Not a copy: closing a copy of a file's descriptor would give up the locks on that file."""
    borrowed = socket.socket(fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def _program(sources: Collection[Address]) -> list[_Instruction]:
    """It goes by the packet's version, since an IPv6 socket also gets IPv4 packets."""
    four: list[_Instruction] = [(_LOAD_WORD, 0, 0, _IP_HEADER + 12)]
    six: list[_Instruction] = []
    for source in sources:
        if source.version == 4:
            four += [(_IF_EQUAL, 0, 1, int(source)), _PASS]
            continue
        for place, word in enumerate(struct.unpack("!4I", source.packed)):
            load = (_LOAD_WORD, 0, 0, _IP_HEADER + 8 + 4 * place)
            six += [load, (_IF_EQUAL, 0, 7 - 2 * place, word)]  # Or on to the next source.
        six.append(_PASS)
    version = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_SHIFT_RIGHT, 0, 0, 4)]
    choice = [(_IF_EQUAL, 1, 0, 4), (_JUMP, 0, 0, len(four) + 1)]
    return [*version, *choice, *four, _DROP, *six, _DROP]


def _attach(target: socket.socket, option: int, program: list[_Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    target.setsockopt(socket.SOL_SOCKET, option, described)
