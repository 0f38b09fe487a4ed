"""The user's clone. Git gets its arguments as a list, never through a shell."""

import os
import subprocess
from pathlib import Path
from typing import IO

from .errors import GitError
from .settings import StrPath

SHA256_DIGITS = 64
# A git hook sets these, and they would beat the path that was asked for.
OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
FETCH = ("fetch", "--no-tags", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules", "--")


class Clone:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).resolve()

    def git(self, *arguments: str, stdin: bytes = b"", stdout: IO[bytes] | int = subprocess.PIPE) -> str:
        environment = {name: value for name, value in os.environ.items() if name not in OTHER_REPOSITORY}
        environment.update(GIT_NO_REPLACE_OBJECTS="1", GIT_TERMINAL_PROMPT="0")
        command = ["git", "-C", str(self.path), *arguments]
        try:
            done = subprocess.run(
                command, input=stdin, stdout=stdout, stderr=subprocess.PIPE, env=environment, check=False
            )
        except FileNotFoundError:
            raise GitError("git is not on PATH; install it") from None
        if done.returncode != 0:
            complaint = " ".join(done.stderr.decode(errors="replace").split())
            raise GitError(f"`git {arguments[0]}` failed in {self.path}: {complaint}")
        return (done.stdout or b"").decode(errors="replace").strip()

    def ask(self, *arguments: str) -> str | None:
        """None when git says no."""
        try:
            return self.git(*arguments)
        except GitError:
            return None

    def commit_of(self, name: str) -> str | None:
        return self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", "--end-of-options", older, newer) is not None

    def fork_point(self, commit: str) -> str | None:
        """The newest commit that `commit` shares with the remote's default branch."""
        return self.ask("merge-base", "refs/remotes/origin/HEAD", commit)

    def first_commit(self, commit: str) -> str:
        """The same in every clone. The command line uses it as `Repository.key` too."""
        return self.git("rev-list", "--max-parents=0", "--first-parent", commit)

    def author(self) -> tuple[str, str]:
        """Both are empty if git knows nobody, and the controller then chooses."""
        name, _, rest = (self.ask("var", "GIT_AUTHOR_IDENT") or "").partition(" <")
        return name, rest.partition(">")[0]

    def require_whole_history(self) -> None:
        instead = "or let nodes fetch it with `Repository.at_url`"
        if self.git("rev-parse", "--is-shallow-repository") == "true":
            raise GitError(f"{self.path} is a shallow clone; run `git fetch --unshallow`, {instead}")
        if self.ask("config", "--get-regexp", r"^(remote\..*\.promisor|extensions\.partialclone)$"):
            raise GitError(f"{self.path} is a partial clone; clone it without --filter, {instead}")

    def path_in(self, commit: str, file: Path) -> str:
        """The file's name in `commit`, if it stands there as it is now. Otherwise empty."""
        root = self.ask("rev-parse", "--show-toplevel")
        if not root or not file.resolve().is_relative_to(root):
            return ""
        name = file.resolve().relative_to(root).as_posix()
        committed = self.ask("rev-parse", "--verify", "--quiet", f"{commit}:{name}")
        return name if committed == self.git("hash-object", "--", str(file.resolve())) else ""

    def write_bundle(self, file: IO[bytes], tip: str, known: list[str]) -> None:
        """Written by hand, because `git bundle` takes only what a ref names."""
        version = "# v3 git bundle\n@object-format=sha256" if len(tip) == SHA256_DIGITS else "# v2 git bundle"
        prerequisites = "".join(f"-{commit}\n" for commit in known)
        file.write(f"{version}\n{prerequisites}{tip} refs/remuda/sent\n\n".encode())
        file.flush()
        revisions = f"{tip}\n" + "".join(f"^{commit}\n" for commit in known)
        pack = ("pack-objects", "--revs", "--stdout", "--quiet", "--delta-base-offset")
        self.git(*pack, stdin=revisions.encode(), stdout=file)

    def advance_branch(self, branch: str, commit: str, run_id: str) -> None:
        name = f"refs/heads/{branch}"
        if self.is_ancestor(commit, name):
            return
        try:
            # A fetch only fast-forwards, and refuses a branch that any worktree has checked out.
            self.git(*FETCH, ".", f"{commit}:{name}")
        except GitError as refusal:
            # Another follower of the same run may have got there first.
            if self.is_ancestor(commit, name):
                return
            kept = f"refs/remuda/{run_id}/head"
            self.git("update-ref", kept, commit)
            raise GitError(
                f"branch {branch} was left alone; merge the run's work from {kept} ({refusal})"
            ) from None
