"""The kernel's tables of sockets, which give the addresses and the peer for a socket's inode.

Netlink's `sock_diag` answers ten times faster than `/proc/net`, and alone knows a Unix socket's peer. But it tells only
of our own network namespace, and a sandbox may lack it, so `/proc/PID/net` stands in. No packet leaves the host, and
the sockets themselves are not touched.
"""

from __future__ import annotations

import _socket  # Programs patch `socket`, and this may run on a thread of theirs.
import contextlib
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from instrument._kernel.refusals import tolerated
from instrument._real import open_file, os, time

# A host can have a million sockets. Those beyond this much of a table stay unknown.
_MOST_BYTES = 1 << 20

# From <linux/netlink.h>, <linux/sock_diag.h>, <linux/inet_diag.h> and <linux/unix_diag.h>.
_AF_NETLINK, _AF_UNIX, _NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 16, 1, 4, 20
_ONE, _ALL, _ERROR, _DONE = 0x1, 0x301, 2, 3
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_INET_REQUEST = struct.Struct("=BB2xI48x")
_INET_REPLY = struct.Struct("=BB2x2s2s16s16s28xI")
_INFO_REQUEST, _WITH_INFO, _INFO = struct.Struct("=BBBxI48x"), 0x2, 2
# Of `tcp_info`: the retransmissions under way, and the milliseconds since data was last sent and last received.
_TCP_INFO = struct.Struct("=2xB41xI4xI")
_UNIX_REQUEST = struct.Struct("=B3xIIIq")
_UNIX_REPLY = struct.Struct("=2xBx12x")
_SHOW_NAME_AND_PEER, _NAME, _PEER, _NO_COOKIE = 0x5, 0, 2, -1
_TIME_WAIT, _LISTEN = 6, 10
_EVERY_STATE = 0xFFF
# Established, or closed in one direction only.
_CONNECTED = 1 << 1 | 1 << 5 | 1 << 8
_MOST_DESCRIPTORS = 2048
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


class Protocol(NamedTuple):
    table: str
    """Its file in `/proc/net`."""
    family: int
    number: int


PROTOCOLS = {
    "TCP": Protocol("tcp", _socket.AF_INET, _socket.IPPROTO_TCP),
    "TCPv6": Protocol("tcp6", _socket.AF_INET6, _socket.IPPROTO_TCP),
    "UDP": Protocol("udp", _socket.AF_INET, _socket.IPPROTO_UDP),
    "UDPv6": Protocol("udp6", _socket.AF_INET6, _socket.IPPROTO_UDP),
}
"""By the name that `protocol_of` gives."""


class Address(NamedTuple):
    host: bytes
    """In network order. An IPv4 address has four bytes, also on an IPv6 socket."""
    port: int

    def __str__(self) -> str:
        if len(self.host) == 4:
            return f"{_socket.inet_ntop(_socket.AF_INET, self.host)}:{self.port}"
        return f"[{_socket.inet_ntop(_socket.AF_INET6, self.host)}]:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.host[0] == 127 if len(self.host) == 4 else self.host == bytes(15) + b"\1"


class InternetSocket(NamedTuple):
    inode: int
    """0 for a connection that has yet to be accepted."""
    local: Address
    remote: Address
    """Its port is 0 if the socket is not connected."""


class UnixSocket(NamedTuple):
    path: str
    """Empty if it has none. An abstract name begins with "@"."""
    is_listening: bool
    peer: int
    """The inode of the other end, or 0."""


def protocol_of(pid: int, descriptor: int) -> str:
    """Such as "TCP", "UDPv6" or "UNIX-STREAM". Empty if it is no socket any more."""
    if sys.platform == "linux":
        with tolerated():
            return os.getxattr(f"/proc/{pid}/fd/{descriptor}", "system.sockprotoname").rstrip(b"\0").decode()
    return ""


def network_of(pid: int) -> str:
    """Names the process's network namespace."""
    with tolerated():
        return os.readlink(f"/proc/{pid}/ns/net")
    return ""


def internet_sockets(pid: int, protocol: Protocol) -> list[InternetSocket]:
    """Those of the process's network namespace."""
    if network_of(pid) == network_of(os.getpid()):
        with tolerated():
            request = _INET_REQUEST.pack(protocol.family, protocol.number, _EVERY_STATE & ~(1 << _TIME_WAIT))
            return list(map(_from_netlink, _ask(request, _ALL)))
    with tolerated(), open_file(f"/proc/{pid}/net/{protocol.table}", "rb") as table:
        return parse_table(table.readlines(_MOST_BYTES))
    return []


class LastData(NamedTuple):
    peer: str
    time: int
    """Nanoseconds on the monotonic clock."""


class Traffic:
    """When each TCP connection of our network namespace last carried data. The kernel is asked once, on first use."""

    def __init__(self) -> None:
        self._by_link: dict[str, LastData] | None = None

    def of(self, pid: int) -> list[LastData]:
        """Of the connections that a process has open."""
        links = _socket_links(pid)
        if links and self._by_link is None:
            self._by_link = {**_last_data(PROTOCOLS["TCP"]), **_last_data(PROTOCOLS["TCPv6"])}
        known = self._by_link or {}
        return [known[link] for link in links if link in known]


def _socket_links(pid: int) -> list[str]:
    links = []
    with tolerated():
        for descriptor in os.listdir(f"/proc/{pid}/fd")[:_MOST_DESCRIPTORS]:
            with tolerated():
                links.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return [link for link in links if link.startswith("socket:")]


def _last_data(protocol: Protocol) -> dict[str, LastData]:
    found, now = {}, time.monotonic_ns()
    with tolerated():
        request = _INFO_REQUEST.pack(protocol.family, protocol.number, _WITH_INFO, _CONNECTED)
        for reply in _ask(request, _ALL):
            info = dict(_attributes(reply[_INET_REPLY.size :])).get(_INFO, b"")
            if len(info) < _TCP_INFO.size:
                continue
            retransmissions, since_sent, since_received = _TCP_INFO.unpack_from(info)
            # Sending the same bytes again to a peer that has gone is no progress.
            milliseconds = since_received if retransmissions else min(since_sent, since_received)
            connection = _from_netlink(reply)
            found[f"socket:[{connection.inode}]"] = LastData(str(connection.remote), now - milliseconds * 1_000_000)
    return found


def _address(host: bytes, port: int) -> Address:
    return Address(host.removeprefix(_MAPPED_IPV4), port)


def _from_netlink(reply: bytes) -> InternetSocket:
    family, _, local_port, remote_port, local, remote, inode = _INET_REPLY.unpack_from(reply)
    size = 4 if family == _socket.AF_INET else 16
    return InternetSocket(
        inode,
        _address(local[:size], int.from_bytes(local_port, "big")),
        _address(remote[:size], int.from_bytes(remote_port, "big")),
    )


def parse_table(lines: list[bytes]) -> list[InternetSocket]:
    """Of `/proc/net/tcp` and its like, with their line of headings."""
    rows = (line.split() for line in lines[1:])
    return [InternetSocket(int(row[9]), _parse_address(row[1]), _parse_address(row[2])) for row in rows if len(row) > 9]


def _parse_address(text: bytes) -> Address:
    """The kernel prints each four bytes of the host as a number in the machine's own order."""
    host, _, port = text.partition(b":")
    words = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
    return _address(b"".join(words), int(port, 16))


def unix_socket(inode: int) -> UnixSocket | None:
    """None if it is closed, or lies in another network namespace."""
    with tolerated():
        for reply in _ask(_UNIX_REQUEST.pack(_AF_UNIX, _EVERY_STATE, inode, _SHOW_NAME_AND_PEER, _NO_COOKIE), _ONE):
            (state,) = _UNIX_REPLY.unpack_from(reply)
            attributes = dict(_attributes(reply[_UNIX_REPLY.size :]))
            path = attributes.get(_NAME, b"").rstrip(b"\0").replace(b"\0", b"@")
            peer = int.from_bytes(attributes.get(_PEER, b""), sys.byteorder)
            return UnixSocket(os.fsdecode(path), state == _LISTEN, peer)
    return None


def _ask(request: bytes, extent: int) -> list[bytes]:
    """The kernel's replies, without their headers. Raises OSError if it refuses."""
    replies: list[bytes] = []
    with contextlib.closing(_socket.socket(_AF_NETLINK, _socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)) as kernel:
        # The kernel writes each reply within our own calls, so there is never anything to wait for.
        kernel.setblocking(False)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, extent, 0, 0) + request)
        received = 0
        while received < _MOST_BYTES:
            data = kernel.recv(1 << 15)
            received += len(data)
            for kind, body in _messages(data):
                if kind in (_ERROR, _DONE):
                    if error := -int.from_bytes(body[:4], sys.byteorder, signed=True):
                        raise OSError(error, os.strerror(error))
                    return replies
                replies.append(body)
            if extent == _ONE:
                break
    return replies


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + _HEADER.size <= len(data):
        length, kind, *_ = _HEADER.unpack_from(data, at)
        yield kind, data[at + _HEADER.size : at + length]
        at += _aligned(max(length, _HEADER.size))


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at + _ATTRIBUTE.size <= len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        yield kind, data[at + _ATTRIBUTE.size : at + length]
        at += _aligned(max(length, _ATTRIBUTE.size))


def _aligned(length: int) -> int:
    return (length + 3) & ~3
