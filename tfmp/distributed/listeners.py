"""Limits who can connect to the libraries' listeners, none of which authenticates or takes a list of callers.

Linux lets any process give its own sockets a small packet filter (classic BPF), and those sockets are this process's.
"""

import ctypes
import errno
import ipaddress
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import psutil

from tfmp.logs import log

_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000  # the offset at which a filter finds it
_SOURCE_OFFSETS = {4: 12, 6: 8}  # by the version of IP
_WHOLE_PACKET = 2**32 - 1

Instruction = tuple[int, int, int, int]  # the operation, how far to jump if true and if false, and a constant


def own_addresses() -> list[str]:
    """Of every interface, since NCCL may choose another network than the coordinator's."""
    families = (socket.AF_INET, socket.AF_INET6)
    found = (each for interface in psutil.net_if_addrs().values() for each in interface if each.family in families)
    return sorted({each.address.partition("%")[0] for each in found})


def listen(port: int, reuse_port: bool = False) -> socket.socket:
    """On every interface, since a machine's own name often resolves to its loopback there."""
    is_dual = socket.has_dualstack_ipv6() and "::1" in own_addresses()  # as gRPC decides
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, reuse_port=reuse_port, dualstack_ipv6=is_dual
    )


def open_gate(callers: Collection[str]) -> int:
    """Reserves a port on which the framework's server will hear only from `callers`, from its first moment.

    The server shares the port with a socket that ignores every call, and Linux hands each call to one of the two.
    """
    with listen(0, reuse_port=True) as gate:
        port = gate.getsockname()[1]
        with _saying_if_left_open(port):
            _attach(gate, _SO_ATTACH_FILTER, _filter([], 0))
            _attach(gate, _SO_ATTACH_REUSEPORT_CBPF, _filter(callers, 1))
            gate.detach()  # it stays open as long as the process
    return port


def limit_listeners(callers: Collection[str], closed_port: int | None = None) -> None:
    """Every listener of this process ignores all but `callers`, and those on `closed_port` ignore them too."""
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN:
            port = found.laddr.port
            admitted = [each for each in callers if found.family == socket.AF_INET6 or ":" not in each]
            with _saying_if_left_open(port), socket.fromfd(found.fd, found.family, found.type) as listener:
                _attach(listener, _SO_ATTACH_FILTER, _filter([] if port == closed_port else admitted, _WHOLE_PACKET))


@contextmanager
def _saying_if_left_open(port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EBADF, errno.ENOTSOCK):  # with those, its library has closed it since
            log.warning(
                f"Port {port} is open to all who reach it, as this system refuses a socket filter ({error.strerror}). "
                "With many workers, raise net.core.optmem_max; otherwise put the job behind a firewall."
            )


def _filter(callers: Collection[str], verdict: int) -> list[Instruction]:
    """Returns `verdict` for a packet from one of `callers`, and 0 for any other."""
    by_version: dict[int, list[Instruction]] = {4: [], 6: []}
    for address in map(ipaddress.ip_address, callers):
        words = struct.unpack(f"!{len(address.packed) // 4}I", address.packed)
        for index, word in enumerate(words):
            load = (_LOAD_WORD, 0, 0, _IP_HEADER + _SOURCE_OFFSETS[address.version] + 4 * index)
            to_next_address = 2 * (len(words) - index) - 1
            by_version[address.version] += [load, (_JUMP_IF_EQUAL, 0, to_next_address, word)]
        by_version[address.version].append((_RETURN, 0, 0, verdict))
    four, six = ([*instructions, (_RETURN, 0, 0, 0)] for instructions in by_version.values())
    version = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_SHIFT_RIGHT, 0, 0, 4)]
    return [*version, (_JUMP_IF_EQUAL, 1, 0, 4), (_JUMP, 0, 0, len(four)), *four, *six]


def _attach(listener: socket.socket, option: int, program: list[Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    listener.setsockopt(socket.SOL_SOCKET, option, struct.pack("HP", len(program), ctypes.addressof(code)))
