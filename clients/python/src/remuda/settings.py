"""Turns arguments and the command line's variables into channels and a token."""

import ipaddress
import os
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from .errors import RemudaError

StrPath = str | os.PathLike[str]

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 32 << 20),
    # gRPC's own backoff grows to two minutes, and would sleep through a controller's return.
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Notices a dead peer during a transfer, which has no deadline.
    ("grpc.keepalive_time_ms", 30_000),
]


def read_file(path: StrPath, what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise RemudaError(f"cannot read {what} from {path}: {error.strerror}") from None


def read_setting(variable: str, what: str, path: StrPath | None = None) -> bytes | None:
    path = path or os.environ.get(variable)
    return read_file(path, f"{what} ({variable})") if path else None


def find_token(token: str | None, token_file: StrPath | None) -> str:
    """Empty when there is none, as for an `--insecure` controller. Either argument beats both variables."""
    if not token and not token_file:
        token = os.environ.get("REMUDA_TOKEN")
    if not token:
        token = (read_setting("REMUDA_TOKEN_FILE", "the token", token_file) or b"").decode(errors="replace")
    token = token.strip()
    # gRPC's own complaint would quote the secret.
    if not (token.isascii() and token.isprintable()):
        raise RemudaError("the token is not one line of ASCII; copy it again from `remuda token create`")
    return token


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def open_channel(url: str, ca: StrPath | None) -> grpc.Channel:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https"):
        raise RemudaError(f"{url!r} is not a controller's URL; write it as https://HOST:7420")
    port = port or (443 if parts.scheme == "https" else 80)
    target = f"dns:///[{host}]:{port}" if ":" in host else f"dns:///{host}:{port}"
    if parts.scheme == "http":
        if not is_loopback(host):
            raise RemudaError(f"{url} would send the token in the clear; use https://, or a loopback address")
        return grpc.insecure_channel(target, [*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)])
    credentials = grpc.ssl_channel_credentials(
        read_setting("REMUDA_CA", "the CA's certificate", ca),
        read_setting("REMUDA_CLIENT_KEY", "the client's key"),
        read_setting("REMUDA_CLIENT_CERT", "the client's certificate"),
    )
    return grpc.secure_channel(target, credentials, CHANNEL_OPTIONS)
