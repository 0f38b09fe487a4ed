"""A client for a Remuda fleet. Start with `Client`; the generated messages are in `remuda.v1`."""

from .batch import Batch
from .client import Client, SubmitOptions
from .errors import CallError, GitError, RemudaError, WaitTimeout
from .repository import Repository
from .run import Run

__all__ = [
    "Batch",
    "CallError",
    "Client",
    "GitError",
    "RemudaError",
    "Repository",
    "Run",
    "SubmitOptions",
    "WaitTimeout",
]
