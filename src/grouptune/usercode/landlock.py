"""Confine this process on Linux, and then run a script in it: `python landlock.py SCRIPT FOLDER READABLE...`.

Landlock limits which files can be opened. It does not cover sockets of every kind, nor a file's mode, owner and times,
so a seccomp filter refuses those system calls. This file imports only the standard library, to start quickly.
"""

import ctypes
import errno
import os
import struct
import sys

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # system calls, with these numbers on every architecture
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, TRUNCATE = 1 << 0, 1 << 1, 1 << 2, 1 << 3, 1 << 14
SCOPE_SIGNALS_AND_ABSTRACT_SOCKETS = 0b11
NO_NEW_PRIVILEGES, CAPABILITY_VERSION = 38, 0x20080522
ALLOW, RETURN_ERRNO, NOT_EQUAL, MASKED_EQUAL = 0x7FFF0000, 0x00050000, 1, 7  # of libseccomp

REFUSED: tuple[str | int, ...] = (
    *("socket", "connect", "io_uring_setup", "keyctl", "add_key", "request_key", "truncate"),
    *("shmget", "shmat", "shmctl", "msgget", "msgsnd", "msgrcv", "msgctl", "semget", "semop", "semtimedop", "semctl"),
    *("setsid", "setpgid"),  # so that killing the process group ends everything
    *("chown", "fchown", "lchown", "fchownat"),
    *(f"{prefix}{verb}xattr" for prefix in ("", "l", "f") for verb in ("set", "remove")),
    *(463, 466, 469),  # setxattrat, removexattrat and file_setattr, which libseccomp may not know by name
)
# These do nothing and report success, so that `shutil.copy` and `Path.touch` still work. 452 is fchmodat2.
IGNORED: tuple[str | int, ...] = ("chmod", "fchmod", "fchmodat", 452, "utime", "utimes", "futimesat", "utimensat")
SIGNALLING = ("kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")  # whose first argument is a process

libc = ctypes.CDLL(None, use_errno=True)


def confine(folder: str, readable: list[str], version: int) -> None:
    """Irreversibly cut this process off from the network, root's capabilities and all files but the given ones.

    It may write in `folder`, and only read the paths in `readable`.
    """
    _checked(libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0))
    _filter_system_calls(version)
    everything = (1 << {1: 13, 2: 14, 3: 15, 4: 15}.get(version, 16)) - 1  # the rights that this kernel knows
    handled = struct.pack("QQQ", everything, 0, SCOPE_SIGNALS_AND_ABSTRACT_SOCKETS if version >= 6 else 0)
    ruleset = _checked(libc.syscall(CREATE_RULESET, handled, len(handled), 0))
    rights = {path: EXECUTE | READ_FILE | READ_DIR * os.path.isdir(path) for path in (*readable, "/dev/urandom")}
    for path, allowed in (rights | {folder: everything, os.devnull: READ_FILE | WRITE_FILE | TRUNCATE}).items():
        opened = os.open(path, os.O_PATH)
        _checked(libc.syscall(ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed & everything, opened), 0))
        os.close(opened)
    _checked(libc.syscall(RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
    _checked(libc.capset(struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24)))


def _filter_system_calls(landlock_version: int) -> None:
    """Install a seccomp filter for what Landlock does not cover, which is more on an older kernel."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))

    def add(call: str | int, error: int, *condition: int) -> None:
        """Make a system call return `error`, always or if (argument, comparison, value, value) holds."""
        number = seccomp.seccomp_syscall_resolve_name(call.encode()) if isinstance(call, str) else call
        packed = struct.pack("IIQQ", *condition) if condition else None
        if number >= 0 and (
            code := seccomp.seccomp_rule_add_array(rules, RETURN_ERRNO | error, number, bool(packed), packed)
        ):
            raise OSError(-code, f"libseccomp refused a rule for {call}")

    for call in (*REFUSED, *IGNORED):
        add(call, errno.EPERM if call in REFUSED else 0)
    add("socketpair", errno.EPERM, 1, MASKED_EQUAL, 0b10, 0b10)  # a datagram socket could send to others by their path
    add("prlimit64", errno.EPERM, 0, NOT_EQUAL, 0, 0)  # the limits of another process
    if landlock_version < 3:  # which lets a file be emptied by opening it for reading with O_TRUNC
        add("openat2", errno.ENOSYS)
        for call, argument in (("open", 1), ("openat", 2)):
            for mode in (os.O_RDONLY, os.O_ACCMODE):
                add(call, errno.EPERM, argument, MASKED_EQUAL, os.O_TRUNC | os.O_ACCMODE, os.O_TRUNC | mode)
    if landlock_version < 6:  # which lets signals out
        for call in SIGNALLING:
            add(call, errno.EPERM, 0, NOT_EQUAL, os.getpid(), 0)
        for call in ("tkill", "pidfd_open"):
            add(call, errno.EPERM)
    if code := seccomp.seccomp_load(rules):
        raise OSError(-code, "the seccomp filter could not be installed")


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    confine(sys.argv[2], sys.argv[3:], version=_checked(libc.syscall(CREATE_RULESET, None, 0, 1)))
    sys.argv = sys.argv[1:2]
    with open(sys.argv[0], "rb") as script:  # runpy would take longer to import than most answers take to test
        code = compile(script.read(), sys.argv[0], "exec")
    exec(code, {"__name__": "__main__"})
