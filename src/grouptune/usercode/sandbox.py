"""Build the command that runs a Python script in the system's sandbox: Landlock, bubblewrap, or that of macOS.

In each of them the script has no network, may write only in its own folder, and may read only that folder, itself, the
system's programs and libraries, and Python with its installed packages.
"""

import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from grouptune.core.errors import InputError

LANDLOCK = Path(__file__).with_name("landlock.py")
PYTHON = (sys.executable, "-P", "-u")
# Not all of /usr or of Python's prefix: a project often lies in /usr/src/app, and may be a virtual environment itself.
PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib64", "libexec", "Frameworks", "pyvenv.cfg")
SYSTEM_FILES = (
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/localtime", "/usr/share/zoneinfo", "/nix/store"),
    *("/System/Library", "/System/Volumes/Preboot/Cryptexes", "/private/var/db/dyld", "/private/var/db/timezone"),
    *("/opt/homebrew/Cellar", "/opt/homebrew/opt", "/usr/local/Cellar", "/usr/local/opt"),
)

# Takes a script and its folder, and returns the command that runs it there.
Sandbox = Callable[[Path, str], list[str]]


@cache
def find_sandbox() -> Sandbox:
    """Return the first kind of sandbox that works on this machine, or raise InputError to say why none does."""
    candidates = {"sandbox-exec": seatbelt} if sys.platform == "darwin" else {"Landlock": landlock, "bwrap": bubblewrap}
    problems = []
    for name, sandbox in candidates.items():
        if not (problem := why_unusable(sandbox)):
            return sandbox
        problems.append(f"{name}: {problem}")
    raise InputError(
        f"code that a model wrote needs a sandbox, and none works here ({'; '.join(problems)}). On Linux, install "
        "bubblewrap, or use a kernel with Landlock. If the whole run is isolated already, set rewards.sandbox = false"
    )


def why_unusable(sandbox: Sandbox) -> str:
    """Run an empty script in a sandbox, and return the last line of its error, or "" if it worked."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "empty.py")).touch()
        try:
            trial = subprocess.run(sandbox(script, folder), env=environment(folder), cwd=folder, capture_output=True)
        except OSError as error:
            return "not installed" if isinstance(error, FileNotFoundError) else str(error)
    last_line = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return (last_line[:200] or f"exit status {trial.returncode}") if trial.returncode else ""


def environment(folder: str) -> dict[str, str]:
    """Return the environment variables for a model's code, which hold none of the user's keys."""
    kept = ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "SYSTEMROOT")
    return {
        **{name: os.environ[name] for name in kept if name in os.environ},
        **dict.fromkeys(("HOME", "TMPDIR"), folder),
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),  # each thread would reserve memory
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # so that the order of a set, and with it a score, is the same in every run
        "PYTHONUSERBASE": site.getuserbase(),
    }


def no_sandbox(script: Path, folder: str) -> list[str]:
    """Return the command that runs a script with all of the user's rights."""
    return [*PYTHON, str(script)]


def bubblewrap(script: Path, folder: str) -> list[str]:
    """Return the command that runs a script in new Linux namespaces, in which only the allowed files exist."""
    mounts = [word for path in _readable(script) for word in ("--ro-bind", path, path)]
    return [
        *(shutil.which("bwrap") or "bwrap", "--unshare-all", "--cap-drop", "ALL", "--dev", "/dev", "--proc", "/proc"),
        *(*mounts, "--bind", folder, folder, "--chdir", folder, "--remount-ro", "/proc", "--remount-ro", "/"),
        *no_sandbox(script, folder),
    ]


def landlock(script: Path, folder: str) -> list[str]:
    """Return the command that runs a script under Landlock and seccomp, which need no rights, even in a container."""
    return [*no_sandbox(LANDLOCK, folder), str(script), folder, *_readable(script)]


def seatbelt(script: Path, folder: str) -> list[str]:
    """Return the command that runs a script in the sandbox of macOS."""

    def below(*paths: str) -> str:
        return " ".join(f"(subpath {json.dumps(os.path.realpath(path), ensure_ascii=False)})" for path in paths)

    profile = f"""(version 1) (deny default)
        (allow process-fork process-exec sysctl-read file-read-metadata ipc-posix-sem)
        (allow signal (target same-sandbox)) (allow process-info* (target same-sandbox))
        (allow file-read* file-map-executable (literal "/") {below(*_readable(script), "/dev/urandom")})
        (allow file-read* file-write* {below(folder, "/dev/null")})"""
    return ["/usr/bin/sandbox-exec", "-p", profile, *no_sandbox(script, folder)]


def _readable(script: Path) -> list[str]:
    """List the existing files and folders that a sandboxed script may read. None holds the user's home or project."""
    prefixes = ("/", "/usr", "/usr/local", sys.base_prefix, sys.prefix)
    paths = [os.path.join(prefix, name) for prefix in prefixes for name in PROGRAM_FOLDERS]
    paths += [*SYSTEM_FILES, *_link_chain(sys.executable), str(script)]
    paths += [path for path in sys.path if path.rstrip("/").endswith(("site-packages", "dist-packages"))]
    paths += [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path.endswith(("/lib", "/lib64"))]
    private, found = (Path.home().resolve(), Path.cwd()), list[Path]()
    for path in sorted({Path(path) for path in paths if os.path.isabs(path) and os.path.exists(path)}):
        if not any(map(path.is_relative_to, found)) and not any(own.is_relative_to(path.resolve()) for own in private):
            found.append(path)
    return list(map(str, found))


def _link_chain(path: str) -> list[str]:
    """List a path and every target along its chain of symbolic links, such as a virtual environment's Python."""
    if not os.path.islink(path):
        return [path]
    return [path, *_link_chain(os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path))))]
