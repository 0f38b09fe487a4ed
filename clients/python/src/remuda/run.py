"""One run: its state, its results and its branch."""

import io
import json
import math
import time
from typing import Any

import grpc

from .connection import CALL_SECONDS, Connection, Endpoint, is_transient
from .errors import CallError, RemudaError, WaitTimeout
from .git import Clone
from .money import MICROS_PER_USD
from .repository import download
from .settings import StrPath
from .v1 import client_pb2, run_pb2

STATES = {number: name.removeprefix("RUN_STATE_").lower() for name, number in run_pb2.RunState.items()}
REWATCH_SECONDS = 0.2


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


class Run:
    """A run as it was last seen. `wait` and `refresh` bring it up to date."""

    def __init__(self, connection: Connection, message: run_pb2.Run, clone: Clone | None = None) -> None:
        self._connection = connection
        self._clone = clone
        self.id = message.id
        self.message = message

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.state}>"

    @property
    def state(self) -> str:
        """`running`, `paused`, `succeeded`, `failed` or `canceled`."""
        return STATES.get(self.message.state, "unknown")

    @property
    def succeeded(self) -> bool:
        return self.message.state == run_pb2.RUN_STATE_SUCCEEDED

    @property
    def reason(self) -> str:
        """Why it is paused or did not succeed, and what to do about it."""
        return self.message.reason

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self.message.metadata)

    @property
    def spent_usd(self) -> float:
        return self.message.spent.usd_micros / MICROS_PER_USD

    def refresh(self) -> "Run":
        request = client_pb2.GetRunRequest(run_id=self.id)
        self.message = self._connection.ask(lambda to: to.client.GetRun, request).run
        return self

    def cancel(self) -> None:
        """The run ends once its nodes have stopped its turns; `wait` waits for that."""
        request = client_pb2.CancelRunRequest(run_id=self.id)
        self.message = self._connection.ask(lambda to: to.client.CancelRun, request).run

    def wait(self, timeout: float | None = None) -> "Run":
        """Returns once the run has ended or is paused, since a paused run waits for a person."""
        deadline = deadline_after(timeout)
        if self.state == "paused":
            self.refresh()
        while self.state == "running":
            if time.monotonic() >= deadline:
                raise WaitTimeout(f"run {self.id} is still running; wait again, or cancel it")
            try:
                self._connection.retry(lambda to: self._watch(to, deadline), until=deadline)
            except CallError:
                if time.monotonic() < deadline:
                    raise
        return self

    def _watch(self, to: Endpoint, deadline: float) -> None:
        request = client_pb2.WatchRunRequest(run_id=self.id, after_sequence=self.message.event_sequence)
        updates = to.client.WatchRun(request, min(CALL_SECONDS, deadline - time.monotonic()), to.auth)
        answered = False
        try:
            for update in updates:
                answered = True
                if update.HasField("run"):
                    self.message = update.run
                    if self.state != "running":
                        return
        except grpc.RpcError as error:
            # A controller that answered was there, so the next outage gets the whole patience.
            if not (answered and is_transient(error)):
                raise
        finally:
            updates.cancel()
        time.sleep(REWATCH_SECONDS)

    def steps(self) -> list[run_pb2.Step]:
        request = client_pb2.ListStepsRequest(run_id=self.id)
        steps: list[run_pb2.Step] = []
        while True:
            page = self._connection.ask(lambda to: to.client.ListSteps, request)
            steps += page.steps
            if not page.next_page_token:
                return steps
            request.page_token = page.next_page_token

    def output(self, step_id: str | None = None) -> str:
        """What a finished step's agent answered. A plan with several steps needs `step_id`."""
        steps = self.steps()
        if step_id is None:
            found = [step for step in steps if step.kind == run_pb2.STEP_KIND_WORK]
        else:
            found = [step for step in steps if step.id == step_id]
        if len(found) != 1:
            raise RemudaError(f"name one step of run {self.id} by its id; `steps()` lists them")
        step = found[0]
        if step.state != run_pb2.STEP_STATE_DONE:
            why = step.reason or self.reason or "call `wait()` first"
            raise RemudaError(f"step {step.id} of run {self.id} is not done, so it has no output: {why}")
        output = io.BytesIO()
        self._connection.read_content(self.message.project, step.output, output)
        return output.getvalue().decode(errors="replace")

    def json(self) -> Any:
        """The output of a step that was given a `schema`, which the node has checked against it."""
        try:
            return json.loads(self.output())
        except json.JSONDecodeError as error:
            raise RemudaError(f"the output of run {self.id} is not JSON ({error}); give a `schema`") from None

    def fetch(self, path: StrPath | None = None) -> str:
        """Brings the run's branch into a clone, by default the uploaded one or else ".", and gives its name.

        A branch that is checked out, or has commits that are not the run's, is left alone.
        """
        if self.state in ("running", "paused"):
            self.refresh()
        run = self.message
        if not run.branch or not run.head:
            raise RemudaError(f"run {self.id} has no branch; submit it with a `repository`, and wait for it")
        clone = Clone(path) if path else self._clone or Clone(".")
        download(self._connection, clone, run)
        clone.advance_branch(run.branch, run.head, run.id)
        return run.branch
