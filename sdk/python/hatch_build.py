"""Puts the `flashpan` program in a wheel that is built from a checkout on Linux."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Program(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        checkout, cargo = Path(self.root).parent.parent, shutil.which("cargo")
        is_wanted = sys.platform == "linux" and not os.environ.get("FLASHPAN_CLIENT_ONLY")
        if not (is_wanted and cargo and (checkout / "orchestrator").is_dir()):
            return
        build = [cargo, "build", "--release", "--locked", "--target-dir", "target"]
        subprocess.run(build, cwd=checkout, check=True)
        build_data["force_include"][str(checkout / "target/release/flashpan")] = "flashpan/bin/flashpan"
        build_data.update(pure_python=False, tag=f"py3-none-linux_{platform.machine()}")
