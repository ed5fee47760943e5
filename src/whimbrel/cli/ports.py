"""Open the ports that the flags name."""

import errno
import socket

from whimbrel.core.errors import StartupError


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use; stop what holds it, or choose another with {flag}.") from None
        if code == errno.EACCES:
            raise StartupError(f"Port {port} needs privileges; choose one above 1023 with {flag}.") from None
        raise StartupError(f"{host!r} is not an address of this machine; check --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no token waits
    return listener


def url_of(scheme: str, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
