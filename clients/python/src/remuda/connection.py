"""Calls to the controller, repeated while it is away."""

import hashlib
import math
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

import grpc

from .errors import CallError, RemudaError
from .settings import StrPath, open_channel
from .v1 import admin_pb2, admin_pb2_grpc, client_pb2, client_pb2_grpc, types_pb2

R = TypeVar("R")
T = TypeVar("T")
Code = grpc.StatusCode

CALL_SECONDS = 60.0
# A wrong address should not take the whole patience to show.
FIRST_CONTACT_SECONDS = 10.0
LONGEST_PAUSE_SECONDS = 2.0
PIECE_BYTES = 256 << 10
# A connection that breaks in mid-call shows as any of the first three.
TRANSIENT = {Code.UNAVAILABLE, Code.UNKNOWN, Code.CANCELLED, Code.DEADLINE_EXCEEDED, Code.RESOURCE_EXHAUSTED}
FIXES = {
    Code.UNAUTHENTICATED: "set REMUDA_TOKEN or REMUDA_TOKEN_FILE to a token from `remuda token create`",
    Code.PERMISSION_DENIED: "use a `submitter` token that covers this project",
    Code.UNAVAILABLE: "check that the controller is running, and that REMUDA_CONTROLLER names it",
    Code.UNIMPLEMENTED: "upgrade the controller",
}
CERTIFICATE_FIX = "set REMUDA_CA to the controller's ca.pem, and use a host name that its certificate has"


def is_bad_certificate(error: grpc.RpcError) -> bool:
    # gRPC has no status of its own for this.
    words = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification", "not in peer certificate")
    return any(word in (error.details() or "") for word in words)


def is_transient(error: grpc.RpcError) -> bool:
    return error.code() in TRANSIENT and not is_bad_certificate(error)


class Endpoint:
    """One controller's address. Every call through it must pass `metadata=endpoint.auth`."""

    def __init__(self, url: str, token: str, ca: StrPath | None) -> None:
        self.url = url
        self.channel = open_channel(url, ca)
        self.client = client_pb2_grpc.ClientServiceStub(self.channel)
        self.admin = admin_pb2_grpc.AdminServiceStub(self.channel)
        self.auth = (("authorization", f"Bearer {token}"),) if token else ()

    def explain(self, error: grpc.RpcError) -> CallError:
        fix = CERTIFICATE_FIX if is_bad_certificate(error) else FIXES.get(error.code())
        cause = f"{self.url}: {error.code().name}: {error.details()}"
        return CallError(f"{cause}; {fix}" if fix else cause, error.code())


class Connection:
    def __init__(self, endpoints: list[Endpoint], project: str, patience: float) -> None:
        self._endpoints = endpoints
        self._current = 0
        self._patience = patience
        request = admin_pb2.GetServerInfoRequest()
        info = self.retry(
            lambda to: to.admin.GetServerInfo(request, FIRST_CONTACT_SECONDS, to.auth),
            until=time.monotonic() + FIRST_CONTACT_SECONDS,
        )
        # Named outright, since to ListRuns an empty project means all of them.
        self.project = project or info.default_project
        self.has_teams = "teams" in info.capabilities

    def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.channel.close()

    def retry(self, call: Callable[[Endpoint], T], until: float = math.inf) -> T:
        """`call` must be safe to repeat. `until`, on the monotonic clock, can shorten the patience."""
        pause = 0.1
        while True:
            current = self._current
            try:
                return call(self._endpoints[current])
            except grpc.RpcError as error:
                until = min(until, time.monotonic() + self._patience)
                if not is_transient(error) or time.monotonic() >= until:
                    raise self._endpoints[current].explain(error) from None
            self._current = (current + 1) % len(self._endpoints)
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)

    def ask(self, method: "Callable[[Endpoint], grpc.UnaryUnaryMultiCallable[R, T]]", request: R) -> T:
        """Makes a call that has one answer, with the token, a deadline and retries."""
        return self.retry(lambda to: method(to)(request, CALL_SECONDS, to.auth))

    def write_blob(self, file: IO[bytes]) -> types_pb2.Blob:
        def pieces() -> Iterator[client_pb2.WriteBlobRequest]:
            yield client_pb2.WriteBlobRequest(project=self.project)
            # By offset, since gRPC's thread for a failed try may still be reading.
            offset = 0
            while data := os.pread(file.fileno(), PIECE_BYTES, offset):
                offset += len(data)
                yield client_pb2.WriteBlobRequest(data=data)

        return self.retry(lambda to: to.client.WriteBlob(pieces(), None, to.auth)).blob

    def read_content(self, project: str, content: types_pb2.Content, file: IO[bytes]) -> None:
        """Writes it to `file`, which must be empty."""
        if not content.HasField("blob"):
            file.write(content.inline)
            return
        request = client_pb2.ReadBlobRequest(project=project, sha256=content.blob.sha256)

        def read(to: Endpoint) -> str:
            file.seek(0)
            file.truncate()
            digest = hashlib.sha256()
            for piece in to.client.ReadBlob(request, None, to.auth):
                digest.update(piece.data)
                file.write(piece.data)
            return digest.hexdigest()

        if self.retry(read) != request.sha256:
            raise RemudaError(f"blob {request.sha256} arrived damaged; check the controller's store")
