"""Sockets for connections to upstreams, which a closed local port refuses at once on every system.

Windows answers a refusal by trying again for two seconds. Of the default ports, all but one are usually closed.
"""

import ctypes
import ipaddress
import socket
import struct
import sys

from aiohttp import AddrInfoType

_SIO_TCP_INITIAL_RTO = 0x98000011
_NO_SYN_RETRANSMISSIONS = struct.pack("HBx", 0xFFFF, 0xFE)  # TCP_INITIAL_RTO_PARAMETERS, with the round trip unset


def new_socket(address: AddrInfoType) -> socket.socket:
    """Makes a socket for aiohttp's connector. On Windows, one for a loopback address tries to connect only once."""
    family, kind, protocol, _, (host, *_) = address
    created = socket.socket(family, kind, protocol)
    if sys.platform == "win32" and ipaddress.ip_address(host).is_loopback:  # elsewhere, a packet may really be lost
        # `socket.ioctl` does not know this control. Where Windows does not either, the refusal only stays slow.
        handle = ctypes.c_size_t(created.fileno())
        returned_bytes = ctypes.byref(ctypes.c_ulong())
        setting = _SIO_TCP_INITIAL_RTO, _NO_SYN_RETRANSMISSIONS, len(_NO_SYN_RETRANSMISSIONS)
        ctypes.windll.ws2_32.WSAIoctl(handle, *setting, None, 0, returned_bytes, None, None)
    return created
