"""What the client raises."""

import grpc


class RemudaError(Exception):
    """The base of the others. Its message names the cause and the fix."""


class CallError(RemudaError):
    """The controller refused a call, or could not be reached."""

    def __init__(self, message: str, code: grpc.StatusCode) -> None:
        super().__init__(message)
        self.code = code


class GitError(RemudaError):
    """The local clone cannot do what was asked."""


class WaitTimeout(RemudaError, TimeoutError):
    """A wait ran out. The run goes on."""
