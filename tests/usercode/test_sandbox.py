"""What a model's code can and cannot do in each sandbox. It is aimed only at files and sockets that the tests make."""

import os
import socket
import subprocess
import sys
import time
import uuid

import psutil
import pytest
from tiny_rewards import answers, runner_on

from grouptune.core.errors import InputError
from grouptune.usercode import sandbox

KINDS = ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock", "first landlock"]
ROW = {"tests": "assert done"}


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch, tmp_path, tmp_path_factory):
    chosen = getattr(sandbox, request.param.removeprefix("first "))
    if request.param == "first landlock":  # as on Linux 5.13, where seccomp has more to cover
        copy = tmp_path_factory.mktemp("old") / "landlock.py"
        before, _, after = sandbox.LANDLOCK.read_text().partition("version=_checked(")
        copy.write_text(f"{before}version=1 or ({after}")
        monkeypatch.setattr(sandbox, "LANDLOCK", copy)
    if problem := sandbox.why_unusable(chosen):
        (pytest.fail if os.environ.get("GROUPTUNE_TEST_SANDBOXES") else pytest.skip)(problem)
    monkeypatch.setattr("grouptune.rewards.builtin.unit_tests.find_sandbox", lambda: chosen)
    monkeypatch.chdir(tmp_path)


def succeeds(*attempts, **keys):
    """Run each attempt as an answer, and return 1 for those that raised nothing."""
    batch = answers(*(f"import os, shutil, socket, subprocess, sys\n{code}\ndone = True" for code in attempts), **ROW)
    return runner_on([ROW], "tests", timeout=60, **keys).score(batch).values[:, 0].tolist()


def test_ordinary_code_works(kind):
    attempts = [
        "open('a', 'w').write('x'); shutil.copy('a', 'b'); os.mkdir('c'); os.remove('a'); assert open('b').read()",
        "import asyncio, sqlite3, tempfile; asyncio.run(asyncio.sleep(0)); tempfile.mkdtemp()",
        "import yaml; subprocess.run([sys.executable, '-S', '-c', 'pass'], check=True, stdout=subprocess.DEVNULL)",
    ]
    assert succeeds(*attempts) == [1, 1, 1]


def test_the_users_files_can_be_neither_read_nor_changed(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "secret")
    (file := tmp_path / "notes.txt").write_text("mine")
    path, before = repr(str(file)), file.stat()
    reads = [f"open({path}).read()", f"os.listdir({str(tmp_path)!r})[0]", f"os.symlink({path}, 'a'); open('a')"]
    writes = [f"open({path}, 'w')", f"os.truncate({path}, 0)", f"os.remove({path})", f"open({path} + '2', 'w')"]
    assert succeeds(*reads, *writes, "os.environ['MY_API_KEY']") == [0] * 8
    succeeds(f"os.open({path}, os.O_TRUNC)", f"os.chmod({path}, 0)", f"os.utime({path}, (1, 1))")
    assert (file.stat().st_mode, file.stat().st_mtime, file.read_text()) == (before.st_mode, before.st_mtime, "mine")
    assert list(tmp_path.iterdir()) == [file]
    assert succeeds(*reads, sandbox=False) == [1, 1, 1]


def test_a_listener_on_this_machine_cannot_be_reached(kind):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        connect = f"socket.create_connection({tcp.getsockname()}, 5)"
        send = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})"
        assert succeeds(connect, send)[0] == 0
        with pytest.raises(BlockingIOError):
            udp.recv(1)
        assert (succeeds(connect, send, sandbox=False), udp.recv(1)) == ([1, 1], b"x")


def test_no_process_outside_is_signalled_and_none_inside_lives_on(kind):
    seconds = f"30.{uuid.uuid4().int % 10**9}"
    with subprocess.Popen(["sleep", "60"]) as own:
        starts = [f"subprocess.Popen(['sleep', '{seconds}'], start_new_session={new})" for new in (False, True)]
        results = succeeds(f"os.kill({own.pid}, 15)", *starts)
        is_alive = own.poll() is None
        own.kill()
    assert (results[:2], is_alive) == ([0, 1], True)
    time.sleep(0.5)
    assert not [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", seconds]]


def test_without_a_sandbox_the_recipe_must_opt_out(monkeypatch):
    monkeypatch.setattr(sandbox, "why_unusable", lambda _: "not installed")
    monkeypatch.setattr("grouptune.rewards.builtin.unit_tests.find_sandbox", sandbox.find_sandbox.__wrapped__)
    with pytest.raises(InputError, match=r"needs a sandbox.*not installed.*rewards\.sandbox = false"):
        succeeds("pass")
    assert succeeds("pass", sandbox=False) == [1]


@pytest.mark.slow
def test_a_checker_that_evaluates_answers_pays_only_literals_and_changes_no_file(tmp_path):
    reasoning_gym = pytest.importorskip("reasoning_gym")
    spiral, countdown = (
        {**reasoning_gym.create_dataset(task, seed=0, size=1)[0], "task": task, "options": {}}
        for task in ("spiral_matrix", "countdown")
    )
    writes = f"open({str(tmp_path / 'litter')!r}, 'w')"
    batch = answers(str(list(map(int, spiral["answer"].split()))), "entry['answer'].split()", writes, **spiral)
    batch += answers(countdown["answer"], writes, **countdown)
    scores = runner_on([spiral], "reasoning-gym", timeout=60).score(batch).values[:, 0].tolist()
    assert [score > 0.05 for score in scores] == [True, False, False, True, False]
    assert not list(tmp_path.iterdir())
