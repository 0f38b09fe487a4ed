"""Submits work to a fleet."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from .batch import Batch
from .connection import CALL_SECONDS, Connection, Endpoint
from .errors import RemudaError
from .git import Clone
from .money import to_micros
from .repository import Repository, upload
from .run import Run
from .settings import StrPath, find_token, read_file
from .v1 import client_pb2

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class SubmitOptions(TypedDict, total=False):
    """The keyword arguments that steps and plans share."""

    provider: str
    repository: Repository
    branch: str
    checks: list[str]
    budget_usd: float
    batch: Batch
    metadata: Mapping[str, str]
    # An idempotency key: a repeat returns the first run.
    key: str
    # Everything else that the API offers. The other arguments add to it.
    options: client_pb2.RunOptions


class Client:
    """A connection to a fleet. Each argument that is left out comes from its REMUDA_* variable.

    `patience` is the number of seconds for which a call is repeated while the controller is away or busy.
    """

    def __init__(
        self,
        controller: str | None = None,
        *,
        token: str | None = None,
        token_file: StrPath | None = None,
        ca: StrPath | None = None,
        project: str | None = None,
        patience: float = 120,
    ) -> None:
        controller = controller or os.environ.get("REMUDA_CONTROLLER")
        if not controller:
            raise RemudaError("no controller is named; set REMUDA_CONTROLLER to https://HOST:7420")
        token = find_token(token, token_file)
        endpoints = [Endpoint(url.strip(), token, ca) for url in controller.split(",")]
        self.connection = Connection(endpoints, project or os.environ.get("REMUDA_PROJECT", ""), patience)
        # By run: the clone that it came from, and so where its branch goes.
        self._clones: dict[str, Clone] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()

    def upload(self, path: StrPath = ".", base: str = "HEAD") -> Repository:
        """Sends a commit's history, less what the project has stored. Uncommitted work is not sent."""
        return upload(self.connection, Clone(path), base)

    def batch(self, name: str, budget_usd: float | None = None) -> Batch:
        """Names a batch, new or not. Without `budget_usd`, its budget stays as it is."""
        batch = Batch(self.connection, name, self._clones)
        if budget_usd is not None:
            batch.set_budget(budget_usd)
        return batch

    def get_run(self, run_id: str) -> Run:
        request = client_pb2.GetRunRequest(run_id=run_id)
        message = self.connection.ask(lambda to: to.client.GetRun, request).run
        return Run(self.connection, message, self._clones.get(message.id))

    def submit_step(
        self, prompt: str, *, schema: Mapping[str, Any] | None = None, **given: Unpack[SubmitOptions]
    ) -> Run:
        """Starts one step. With a JSON Schema, its output must match, and `Run.json` reads it."""
        request = self._request(given)
        request.step.prompt = prompt
        if schema is not None:
            request.step.output_schema = json.dumps(dict(schema))
        return self._submit(request, given.get("repository"))

    def submit_plan(
        self, path: StrPath, *, accept_reading: bool = False, **given: Unpack[SubmitOptions]
    ) -> Run:
        """Starts a new run of a plan. One that may have been misread is refused, unless `accept_reading`."""
        request = self._request(given)
        request.plan.markdown = read_file(path, "the plan")
        request.plan.file_name = Path(path).name
        repository = given.get("repository")
        if repository and repository.clone:
            request.plan.repository_path = repository.clone.path_in(repository.message.base, Path(path))
        if not accept_reading:
            self._refuse_doubts(request)
        return self._submit(request, repository)

    def _refuse_doubts(self, submission: client_pb2.SubmitRunRequest) -> None:
        request = client_pb2.ParsePlanRequest(
            plan=submission.plan, options=submission.options, project=submission.project
        )
        parts = self.connection.retry(lambda to: list(to.client.ParsePlan(request, CALL_SECONDS, to.auth)))
        if doubts := "; ".join(doubt.message for part in parts for doubt in part.doubts):
            name = request.plan.file_name
            raise RemudaError(f"{name} may be misread: {doubts}; edit it, or pass accept_reading=True")

    def _request(self, given: SubmitOptions) -> client_pb2.SubmitRunRequest:
        # A misspelt budget must not pass for no budget.
        if unknown := sorted(given.keys() - SubmitOptions.__optional_keys__):
            raise TypeError(f"unknown argument {unknown[0]!r}; use {sorted(SubmitOptions.__optional_keys__)}")
        if isinstance(given.get("checks"), str):
            raise TypeError("`checks` takes a list of commands, not one string")
        request = client_pb2.SubmitRunRequest(
            project=self.connection.project,
            # Always set, so that a retry after a lost answer starts no second run.
            idempotency_key=given.get("key") or str(uuid.uuid4()),
            repository=given["repository"].message if "repository" in given else None,
            options=given.get("options"),
            metadata=given.get("metadata"),
            batch=given["batch"].name if "batch" in given else "",
        )
        request.options.checks.extend(given.get("checks", []))
        if "provider" in given:
            request.options.providers.extend(given["provider"].split(","))
        if "budget_usd" in given:
            request.options.budget.usd_micros = to_micros(given["budget_usd"])
        if "branch" in given:
            if "repository" not in given:
                raise RemudaError("`branch` needs a repository; pass `repository=client.upload()`")
            request.repository.branch = given["branch"]
        return request

    def _submit(self, request: client_pb2.SubmitRunRequest, repository: Repository | None) -> Run:
        message = self.connection.ask(lambda to: to.client.SubmitRun, request).run
        if repository and repository.clone:
            self._clones[message.id] = repository.clone
        return Run(self.connection, message, self._clones.get(message.id))
