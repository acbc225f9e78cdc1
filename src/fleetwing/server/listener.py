"""Claims the port before the model loads, so that a mistake costs no waiting."""

import contextlib
import errno
import ipaddress
import resource
import socket
import ssl

from fleetwing.core.errors import ConfigError
from fleetwing.core.logs import logger
from fleetwing.server import limits
from fleetwing.server.config import API_KEY_VARIABLES, ServerConfig


def claim(settings: ServerConfig) -> socket.socket:
    """Bound but not yet listening: until the model is ready, connections are refused."""
    if settings.ssl_certfile:
        _check_certificate(settings)
    try:
        options = socket.getaddrinfo(
            settings.host.strip("[]") or "0.0.0.0", settings.port, type=socket.SOCK_STREAM
        )
        family, kind, protocol, _, address = min(options, key=lambda o: o[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise refusal(settings, error) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Drops a client that stops reading for good.
        with contextlib.suppress(OSError):
            wait = int(limits.UNREAD_SECONDS * 1000)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, wait)
    if settings.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
        logger.warning(
            "Anyone who can reach %s can use this server. Set --api-key or %s.",
            settings.host,
            API_KEY_VARIABLES[0],
        )
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # Each connection takes a descriptor.
        wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return listener


def refusal(settings: ServerConfig, error: Exception) -> ConfigError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return ConfigError(
            f"Port {settings.port} on {settings.host} is already in use.",
            fix="Stop what listens there, or choose another with --port.",
        )
    return ConfigError(
        f"Cannot listen on {settings.host}, port {settings.port}: {error}.",
        fix="Check --host and --port.",
    )


def url_of(listener: socket.socket, settings: ServerConfig) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _check_certificate(settings: ServerConfig) -> None:
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile or "", settings.ssl_keyfile, password="")
    except OSError as error:
        raise ConfigError(
            f"The certificate {settings.ssl_certfile} or its key cannot be used: {error}.",
            fix="--ssl-certfile and --ssl-keyfile take matching PEM files, without a password.",
        ) from None
