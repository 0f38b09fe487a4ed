"""Sends the history that a run starts from, and brings back the run's own. Neither moves twice."""

import os
import tempfile
from dataclasses import dataclass

from .connection import Connection
from .errors import GitError
from .git import FETCH, Clone
from .v1 import client_pb2, run_pb2, types_pb2

# The controller's limits.
EARLIER_BUNDLES = 16
BLOB_BYTES = 512 << 20


@dataclass(frozen=True)
class Repository:
    """A commit for runs to start from. Get one from `Client.upload`, and use it for any number of runs."""

    message: client_pb2.Repository
    clone: Clone | None = None

    @classmethod
    def at_url(cls, url: str, base: str = "") -> "Repository":
        """One that nodes fetch themselves, if their operator allows it."""
        return cls(client_pb2.Repository(url=url, base=base))


def upload(connection: Connection, clone: Clone, name: str) -> Repository:
    clone.require_whole_history()
    base = clone.commit_of(name)
    if not base:
        raise GitError(f"{clone.path} has no commit {name!r}; commit your work, or give another `base`")
    key = clone.first_commit(base)
    earlier = stored_bundles(connection, clone, key, base) if connection.has_teams else []
    if earlier and earlier[-1].tip == base:
        bundle = earlier.pop().bundle
    else:
        # Another clone needs a tip that it has, so the history is cut where it leaves the default branch.
        cut = clone.fork_point(base) if connection.has_teams else None
        if cut and cut != base and not any(clone.is_ancestor(cut, part.tip) for part in earlier):
            earlier.append(client_pb2.BaseBundle(tip=cut, bundle=send(connection, clone, cut, earlier)))
        bundle = send(connection, clone, base, earlier)
    author, email = clone.author()
    message = client_pb2.Repository(
        bundle=bundle,
        earlier_bundles=earlier,
        base=base,
        source_commit=base,
        key=key,
        author=types_pb2.GitIdentity(name=author, email=email),
    )
    return Repository(message, clone)


def send(
    connection: Connection, clone: Clone, tip: str, earlier: list[client_pb2.BaseBundle]
) -> types_pb2.Blob:
    with tempfile.TemporaryFile() as file:
        clone.write_bundle(file, tip, [part.tip for part in earlier])
        if os.fstat(file.fileno()).st_size > BLOB_BYTES:
            raise GitError(f"the history of {clone.path} is over 512 MiB; use `Repository.at_url`")
        return connection.write_blob(file)


def stored_bundles(connection: Connection, clone: Clone, key: str, base: str) -> list[client_pb2.BaseBundle]:
    """Those that this clone can build on."""
    request = client_pb2.ListBaseBundlesRequest(project=connection.project, key=key)
    stored = connection.ask(lambda to: to.client.ListBaseBundles, request).bundles
    usable = []
    for part in stored[: EARLIER_BUNDLES - 1]:
        if not clone.commit_of(part.tip):
            break
        usable.append(part)
    # A later bundle off the base's line of history saves little. The first holds what all lines share.
    while len(usable) > 1 and not clone.is_ancestor(usable[-1].tip, base):
        usable.pop()
    return usable


def download(connection: Connection, clone: Clone, run: run_pb2.Run) -> None:
    """Brings in every commit up to the run's head."""
    if clone.commit_of(run.head):
        return
    clone.git("rev-parse", "--git-dir")
    if run.repository_url and not clone.commit_of(run.base):
        clone.git(*FETCH, run.repository_url, run.base)
    request = client_pb2.ListHistoryRequest(run_id=run.id)
    history = connection.retry(
        lambda to: [move.commits for move in to.client.ListHistory(request, None, to.auth)]
    )
    tips = [commits.tip for commits in history]
    # The bundles before the base's may lead to commits that the base does not need.
    if run.base in tips and clone.commit_of(run.base):
        history = history[tips.index(run.base) + 1 :]
    for commits in history:
        if not clone.commit_of(commits.tip):
            with tempfile.NamedTemporaryFile() as file:
                connection.read_content(run.project, commits.bundle, file)
                file.flush()
                clone.git("bundle", "unbundle", file.name)
    if not clone.commit_of(run.head):
        raise GitError(f"{clone.path} lacks the base of run {run.id}; fetch it in the clone that it ran on")
