"""Generates `remuda.v1` from the API's .proto files into the wheel, and nothing into the source tree."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# node.proto is left out: only nodes may call it.
FILES = ["admin", "client", "overview", "run", "types"]


def version_in(path: Path, pattern: str) -> str:
    found = re.search(pattern, path.read_text(encoding="utf-8"))
    if not found:
        raise RuntimeError(f"{path.name} does not name the version that it needs; update hatch_build.py")
    return found[1]


class StubHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        proto = Path(self.root, "../../proto").resolve()
        if not proto.is_dir():
            raise RuntimeError(f"{proto} is missing; run `pip wheel clients/python` in a checkout of Remuda")
        if version == "editable":
            raise RuntimeError("an editable install would lack the generated stubs; install without -e")

        self.scratch = tempfile.TemporaryDirectory()
        outputs = [
            f"--{kind}_out={self.scratch.name}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")
        ]
        sources = [f"remuda/v1/{name}.proto" for name in FILES]
        # protoc looks for its plugins on PATH, and the virtualenv need not be active.
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{proto}", *outputs, *sources]
        subprocess.run(protoc, check=True, env={**os.environ, "PATH": path})

        stubs = Path(self.scratch.name, "remuda/v1")
        (stubs / "__init__.py").touch()
        build_data["force_include"][str(stubs)] = "remuda/v1"
        # Generated code refuses to load on a runtime older than its generator.
        grpcio = version_in(stubs / "client_pb2_grpc.py", r"GRPC_GENERATED_VERSION = '(.+)'")
        protobuf = version_in(stubs / "client_pb2.py", r"Protobuf Python Version: (\S+)")
        build_data["dependencies"] += [f"grpcio>={grpcio}", f"protobuf>={protobuf}"]

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
