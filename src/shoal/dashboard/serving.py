"""Running a web server on a port of its own."""

import contextlib
import socket

import uvicorn
from starlette.types import ASGIApp

from shoal.model.errors import ConfigError
from shoal.wire import tcp


def listen(host: str, port: int) -> socket.socket:
    try:
        return tcp.tuned(socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET))
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise ConfigError(f"Cannot listen at {tcp.join_address(host, port)}: {reason}.") from None


def server(app: ASGIApp, certificate: str | None = None, key: str | None = None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_level="error",
        proxy_headers=False,  # or else a header could say who the client is
        server_header=False,
        timeout_graceful_shutdown=1,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        config.load()
    except OSError as error:
        raise ConfigError(f"Cannot use the certificate {certificate} and its key: {error.strerror}.") from None
    return uvicorn.Server(config)


def run(server: uvicorn.Server, sock: socket.socket) -> None:
    """Until Ctrl-C or SIGTERM."""
    with contextlib.suppress(KeyboardInterrupt):
        server.run([sock])
