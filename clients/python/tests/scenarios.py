"""What tests/e2e/python_client.rs runs against its fleet, in a scratch clone: `scenarios.py NAME [ARGUMENT]`.

The fleet's `agent` costs $0.25 a turn. Its prompt picks what it does.
"""

import os
import runpy
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from unittest import TestCase, mock

import remuda
from remuda.connection import Connection
from remuda.v1 import types_pb2

BIG_BYTES = 600_000


def git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout.strip()


def commit(name: str, content: bytes) -> None:
    Path(name).write_bytes(content)
    git("add", name)
    git("commit", "--message", name)


def refused(words: str) -> Any:
    return TestCase().assertRaisesRegex(remuda.RemudaError, words)


@contextmanager
def uploads() -> Iterator[list[int]]:
    """The size of each blob that is sent."""
    sizes = []
    write_blob = Connection.write_blob

    def counted(connection: Connection, file: IO[bytes]) -> types_pb2.Blob:
        blob = write_blob(connection, file)
        sizes.append(blob.size_bytes)
        return blob

    with mock.patch.object(Connection, "write_blob", counted):
        yield sizes


def example(path: str) -> None:
    sys.argv = [path, "agent", "tickets"]
    with uploads() as sizes, TestCase().assertRaises(SystemExit) as ended:
        runpy.run_path(path)
    assert ended.exception.code == 0
    assert len(sizes) == 1, sizes


def budget() -> None:
    client = remuda.Client()
    batch = client.batch("small", budget_usd=0.5)
    for _ in range(4):
        client.submit_step("work", provider="agent", batch=batch, metadata={"team": "a"})
    with mock.patch("remuda.batch.PAGE_SIZE", 3):
        runs = batch.wait()
    assert sorted(run.state for run in runs) == ["paused", "paused", "succeeded", "succeeded"], runs
    assert all(run.metadata == {"team": "a"} for run in runs)
    assert sum(run.spent_usd for run in runs) == 0.5
    with refused("not done.*budget"):
        next(run for run in runs if run.state == "paused").output()

    batch.set_budget(0.75)
    assert sum(run.succeeded for run in batch.wait()) == 3
    (canceled,) = batch.cancel()
    assert client.get_run(canceled).wait().state == "canceled"


def history(binary: str) -> None:
    client = remuda.Client()
    commit("big", os.urandom(BIG_BYTES))
    subprocess.run([binary, "step", "work", "--provider=agent", "--repo=."], check=True, capture_output=True)
    with uploads() as sizes:
        client.upload()
        assert sizes == [], "the command line has sent this commit"
        commit("small", b"new")
        repository = client.upload()
        assert len(sizes) == 1 and sizes[0] < 2000, sizes
    run = client.submit_step("work", provider="agent", repository=repository, checks=["test -f big"]).wait()
    with mock.patch.object(Connection, "read_content", wraps=client.connection.read_content) as read:
        branch = run.fetch()
        run.fetch()
    assert read.call_count == 1
    assert git("show", f"{branch}:small") == "new"
    git("init", "../empty")
    assert git("-C", "../empty", "cat-file", "-s", f"{run.fetch('../empty')}:big") == str(BIG_BYTES)

    # Two people each start from a commit of their own, in a repository that is new to the project.
    git("init", "../shared")
    os.chdir("../shared")
    commit("shared", os.urandom(BIG_BYTES))
    with uploads() as sizes:
        for person in ("first", "second"):
            git("clone", "--no-local", "../shared", f"../{person}")
            os.chdir(f"../{person}")
            commit(person, b"own")
            client.submit_step("work", provider="agent", repository=client.upload()).wait()
    assert BIG_BYTES < sum(sizes) < 1.1 * BIG_BYTES, sizes

    # As a controller from before batches would have it.
    client.connection.has_teams = False
    with uploads() as sizes:
        assert not client.upload().message.earlier_bundles
    assert sizes[0] > BIG_BYTES
    with refused("teams"):
        client.batch("any", budget_usd=1)


def branches() -> None:
    client = remuda.Client()
    run = client.submit_step("work", provider="agent", repository=client.upload(), branch="fix").wait()
    git("worktree", "add", "-b", "fix", "../other")
    with refused("left alone.*checked out"):
        run.fetch()
    assert git("rev-parse", "fix") == run.message.base

    git("-C", "../other", "commit", "--allow-empty", "--message=Mine")
    git("worktree", "remove", "../other")
    with refused(f"left alone.*refs/remuda/{run.id}/head"):
        run.fetch()
    assert git("log", "-1", "--format=%s", "fix") == "Mine"
    assert git("rev-parse", f"refs/remuda/{run.id}/head") == run.message.head

    git("branch", "--force", "fix", "main")
    assert git("rev-parse", run.fetch()) == run.message.head


def plans() -> None:
    client = remuda.Client()
    commit("plan.md", b"# Plan\n\n### Task 1: One\n- [ ] work\n\n### Task 2: Two\n- [ ] work\n")
    run = client.submit_plan("plan.md", provider="agent", repository=client.upload()).wait()
    assert git("show", f"{run.fetch()}:plan.md").count("[x]") == 2
    assert "summary" in run.output(run.steps()[0].id)
    with refused("name one step"):
        run.output()
    assert len(client.submit_step("numbers", provider="agent").wait().output().splitlines()) == 20_000

    Path("notes.md").write_text("# Notes\n\n## Work\n\n- [x] Done already\n- [ ] Not yet\n")
    with refused("accept_reading"):
        client.submit_plan("notes.md", provider="agent")


def mistakes() -> None:
    with refused("in the clear"):
        remuda.Client("http://controller.invalid:7420")
    with refused("UNAUTHENTICATED.*REMUDA_TOKEN"):
        remuda.Client(token="wrong")
    with mock.patch.dict(os.environ, REMUDA_CA=""), refused("REMUDA_CA"):
        remuda.Client()
    Path("../token").write_text(os.environ.pop("REMUDA_TOKEN") + "\n")
    client = remuda.Client(token_file="../token")
    with refused("needs a name"):
        client.batch("", budget_usd=1)
    with TestCase().assertRaisesRegex(TypeError, "budget_usd"):
        client.submit_step("work", budget=1)  # type: ignore[call-arg]
    with refused("no commit"):
        client.upload(base="--all")
    git("clone", "--depth=1", Path.cwd().as_uri(), "../shallow")
    with refused("--unshallow"):
        client.upload("../shallow")
    first, again = (client.submit_step("work", provider="agent", key="once") for _ in range(2))
    assert first.id == again.id


def restart() -> None:
    run = remuda.Client().submit_step("gated", provider="agent")
    with refused("still running"):
        run.wait(timeout=0.2)
    print("waiting", flush=True)
    print(run.wait().state)


def outage() -> None:
    run = remuda.Client(patience=0.5).submit_step("gated", provider="agent")
    print("waiting", flush=True)
    with refused("UNAVAILABLE.*controller is running"):
        run.wait()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
