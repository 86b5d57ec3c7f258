"""Puts the `flashpan` program in the wheel: the one that `scripts/release` names, or a new build."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleProgramHook(BuildHookInterface):  # type: ignore[misc]
    """This hook adds the `flashpan` program to a Linux wheel, unless only the client is asked for."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Adds the program as a script, and tags the wheel for its platform."""
        if sys.platform != "linux" or os.environ.get("FLASHPAN_CLIENT_ONLY"):
            return
        if binary := os.environ.get("FLASHPAN_WHEEL_BINARY") or self._build():
            # As a script it is on the environment's PATH, for `flashpan doctor` and the rest.
            build_data["shared_scripts"][binary] = "flashpan"
            # The plain tag promises nothing about other hosts.
            tag = os.environ.get("FLASHPAN_WHEEL_PLATFORM") or f"linux_{platform.machine()}"
            build_data.update(pure_python=False, tag=f"py3-none-{tag}")

    def _build(self) -> str | None:
        """Builds the program and returns its path, or returns None without cargo or a checkout."""
        checkout = Path(self.root).parent.parent
        cargo = shutil.which("cargo")
        if not (cargo and (checkout / "orchestrator").is_dir()):
            return None
        build = [cargo, "build", "--release", "--locked", "--target-dir", "target"]
        subprocess.run(build, cwd=checkout, check=True)
        return str(checkout / "target/release/flashpan")
