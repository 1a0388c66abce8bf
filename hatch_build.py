"""Compiles the CPU kernels into the wheel. An editable install gets them in the checkout."""

import platform
import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BACKEND = "grouptune/backends/cpu"


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, "src", BACKEND, "build.py")))
        self._temporary = tempfile.TemporaryDirectory()
        folder = build["LIBRARY_FOLDER"] if version == "editable" else Path(self._temporary.name)
        # Without a compiler the package still installs and trains, and says at run time that it is slower.
        for failure in build["compile_for_this_machine"](folder):
            self.app.display_warning(f"A CPU kernel library was not built. {failure}")
        if version != "editable" and (libraries := sorted(folder.glob("*.so"))):
            inside = f"{BACKEND}/{build['LIBRARY_FOLDER'].name}"
            build_data["force_include"] |= {str(file): f"{inside}/{file.name}" for file in libraries}
            # They are loaded with ctypes, so they suit any Python on this platform.
            build_data["pure_python"], build_data["tag"] = False, f"py3-none-{_platform_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._temporary.cleanup()


def _platform_tag() -> str:
    # A universal2 Python would claim both of Apple's architectures, and the libraries are for one.
    name = sysconfig.get_platform().replace("universal2", platform.machine())
    return name.replace("-", "_").replace(".", "_")
