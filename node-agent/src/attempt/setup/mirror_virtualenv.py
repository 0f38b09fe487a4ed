"""Makes a virtualenv that sees this interpreter's packages, with a workspace in place of a checkout.

Usage: python mirror_virtualenv.py TARGET WORKSPACE [CHECKOUT ...]

No package is copied. The new virtualenv lists the old one's folders after its own, and gets its own
version of each file through which an editable install leads to the checkout.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import site
import sys
import sysconfig
import venv
from pathlib import Path
from urllib.parse import unquote, urlparse

IS_VIRTUALENV = sys.prefix != sys.base_prefix


class Relocation:
    """Turns paths in the checkout into paths in the workspace."""

    def __init__(self, workspace: str, checkouts: list[str]) -> None:
        self.workspace = workspace
        roots = "|".join(re.escape(root) for root in sorted(checkouts, key=len, reverse=True))
        # The interpreter's own folder may be in the checkout too, and stays where it is.
        own = "|".join(re.escape(prefix + "/") for prefix in {sys.prefix, os.path.realpath(sys.prefix)})
        self.pattern = re.compile(rf"(?<![\w.-])(?!{own})(?:{roots})(?![\w.-])") if checkouts else None

    def apply(self, text: str) -> str:
        return self.pattern.sub(lambda _: self.workspace, text) if self.pattern else text


def package_folders() -> list[Path]:
    """The folders in which this interpreter finds packages, in its own order."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [Path(folder) for folder in sys.path if folder in known and os.path.isdir(folder)]


def read(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="surrogateescape")


def write(file: Path, text: str) -> None:
    file.write_text(text, encoding="utf-8", errors="surrogateescape")


def mirror_entry(entry: Path, packages: Path, relocation: Relocation) -> None:
    """Gives the new virtualenv its own version of `entry`, if that can lead to the checkout."""
    copy = packages / entry.name
    if os.path.lexists(copy):
        return
    if entry.is_symlink() and relocation.apply(os.path.realpath(entry)) != os.path.realpath(entry):
        copy.symlink_to(relocation.apply(os.path.realpath(entry)))
    elif entry.suffix == ".pth" and entry.is_file():
        # Python reads these files only in its own folders, and takes their paths as relative to them.
        lines = [
            line if line.startswith(("#", "import ", "import\t")) else os.path.normpath(entry.parent / line)
            for line in read(entry).splitlines()
            if line.strip()
        ]
        write(copy, relocation.apply("\n".join(lines)) + "\n")
    elif entry.suffix in (".py", ".egg-link") and entry.is_file():
        text = read(entry)
        if relocation.apply(text) != text:
            write(copy, relocation.apply(text))


def installed_copies(relocation: Relocation) -> list[str]:
    """The workspace's source folders for projects that were installed from the checkout as plain copies."""
    folders = []
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        source = unquote(urlparse(origin.get("url", "")).path)
        project = Path(relocation.apply(source))
        if str(project) != source and origin.get("dir_info", {"editable": True}).get("editable") is not True:
            folders.append(str(project / "src" if (project / "src").is_dir() else project))
    return folders


def scripts() -> list[Path]:
    """The programs that came with this interpreter's packages."""
    folder = Path(sysconfig.get_path("scripts"))
    if IS_VIRTUALENV:
        return list(folder.iterdir())
    names = {
        entry.name
        for distribution in importlib.metadata.distributions()
        for entry in distribution.entry_points
        if entry.group == "console_scripts"
    }
    folders = [Path(site.getuserbase(), "bin"), folder, Path(sys.executable).parent]
    return [place / name for place in folders for name in names]


def mirror_script(script: Path, programs: Path) -> None:
    """A script names its interpreter by path, so it is run through one that names the new interpreter."""
    copy = programs / script.name
    if os.path.lexists(copy) or not script.is_file() or not os.access(script, os.X_OK):
        return
    with script.open("rb") as file:
        start = file.read(1024).split(b"\n")[:2]
    # The second form is how installers write an interpreter whose path is long or has a space.
    is_python = start[0].startswith(b"#!") and (b"python" in start[0] or start[-1].startswith(b"'''exec'"))
    # No program is a link, since an installer that replaced it could write through to the original.
    words = [str(programs / "python"), str(script)] if is_python else [str(script)]
    write(copy, f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    copy.chmod(0o755)


def main(target: Path, relocation: Relocation) -> None:
    needs_pip = not IS_VIRTUALENV and not importlib.util.find_spec("pip")
    with_pip = needs_pip and importlib.util.find_spec("ensurepip") is not None
    venv.EnvBuilder(clear=True, symlinks=True, with_pip=with_pip).create(target)
    packages = next(target.glob("lib/*/site-packages"))
    folders = package_folders()
    # Its name sorts first, since the other files may import from the folders that it lists.
    write(packages / "!mirror.pth", "".join(f"{folder}\n" for folder in [*installed_copies(relocation), *folders]))
    for folder in folders:
        for entry in sorted(folder.iterdir()):
            mirror_entry(entry, packages, relocation)
    for script in scripts():
        mirror_script(script, target / "bin")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Relocation(sys.argv[2], sys.argv[3:]))
