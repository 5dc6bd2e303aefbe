"""Opens the exporter's port. A job may be waiting for that, so this imports nothing slow."""

import errno
import socket
import time
from contextlib import suppress

from memwatch._errors import MemwatchError

_YIELD_SECONDS = 2


def idle_name(port: int) -> str:
    """Where a MEMWATCH_LISTEN server whose jobs have all ended can be asked to leave."""
    return f"\0memwatch/idle/{port}"


def open_port(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 is any free port."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        try:
            return socket.create_server(address, family=family, dualstack_ipv6=both)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not _dismiss_idle_server(port):
                raise
        return socket.create_server(address, family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise MemwatchError(f"Cannot listen on {host!r}, port {port}: {cause}.") from error


def _dismiss_idle_server(port: int) -> bool:
    with socket.socket(socket.AF_UNIX) as asking:
        asking.settimeout(_YIELD_SECONDS)
        try:
            asking.connect(idle_name(port))
        except OSError:
            return False
        with suppress(OSError):
            asking.recv(1)  # returns as the server exits
    time.sleep(0.05)  # the kernel closes its sockets one by one
    return True
