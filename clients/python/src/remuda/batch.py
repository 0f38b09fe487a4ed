"""Runs that share a budget, and are listed and cancelled together."""

import time

from .connection import Connection
from .errors import RemudaError
from .git import Clone
from .money import to_micros
from .run import Run, deadline_after
from .v1 import admin_pb2, client_pb2, types_pb2

PAGE_SIZE = 200


class Batch:
    def __init__(self, connection: Connection, name: str, clones: dict[str, Clone]) -> None:
        # In both cases, the controller would take the batch's budget for a wider one.
        if not connection.has_teams:
            raise RemudaError("this controller has no batches (it lacks the `teams` capability); upgrade it")
        if not name:
            raise RemudaError("a batch needs a name")
        self._connection = connection
        self._clones = clones
        self.name = name

    def set_budget(self, usd: float) -> None:
        """Caps what its runs spend in all, past ones included. Raising it lets paused runs go on."""
        request = admin_pb2.SetBudgetRequest(
            scope=admin_pb2.BudgetScope(project=self._connection.project, batch=self.name),
            limit=types_pb2.Cap(usd_micros=to_micros(usd)),
        )
        self._connection.ask(lambda to: to.admin.SetBudget, request)

    def runs(self) -> list[Run]:
        """Oldest first, whoever submitted them."""
        project = self._connection.project
        request = client_pb2.ListRunsRequest(project=project, batch=self.name, page_size=PAGE_SIZE)
        runs: list[Run] = []
        while True:
            page = self._connection.ask(lambda to: to.client.ListRuns, request)
            runs += (Run(self._connection, run, self._clones.get(run.id)) for run in page.runs)
            if not page.next_page_token:
                return runs[::-1]
            request.page_token = page.next_page_token

    def wait(self, timeout: float | None = None) -> list[Run]:
        """Gives its runs once each has ended or is paused."""
        deadline = deadline_after(timeout)
        while True:
            # Listed afresh, since a run that was paused may have gone on while we waited for another.
            runs = self.runs()
            running = [run for run in runs if run.state == "running"]
            if not running:
                return runs
            for run in running:
                run.wait(deadline - time.monotonic())

    def cancel(self) -> list[str]:
        """Gives the ids of the runs that had not ended."""
        request = client_pb2.CancelBatchRequest(project=self._connection.project, batch=self.name)
        return list(self._connection.ask(lambda to: to.client.CancelBatch, request).run_ids)
