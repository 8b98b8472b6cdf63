"""Both backends by their one interface; and what bubblewrap keeps out, of the test's own files and servers.

Code that tries a limit would stop by itself a little past it, so a broken sandbox harms no machine.
"""

import json
import os
import pathlib
import shlex
import socket
import subprocess
import sys
import tarfile
import time

import psutil
import pytest

from k3train.agents.sandbox import jail
from k3train.agents.sandbox.base import LimitExceeded, Limits, SandboxUnavailable
from k3train.agents.sandbox.bubblewrap import Bubblewrap
from k3train.agents.sandbox.e2b import E2b
from tests.agents.e2b_server import standing_in
from tests.agents.needs import sandboxed

pytestmark = sandboxed
PATIENT = {"seconds": 60, "memory": 2**27, "processes": 8, "disk": 2**21, "files": 64, "output": 2**12}


@pytest.fixture(params=[Bubblewrap, E2b])
def kind(request, monkeypatch):
    with standing_in(monkeypatch) as server:
        yield request.param
        assert not server.running and not server.paused


@pytest.fixture
def box():
    return Bubblewrap(Limits(**PATIENT)).start()


def python(code):
    return f"python -c {shlex.quote(code)}"


def test_commands_and_files(kind):
    with kind(Limits(seconds=60)).start() as box:
        box.write("a b/é.bin", content := bytes(range(256)))
        assert box.run("cp 'a b/é.bin' copy; echo \"it's\"; echo é >&2; exit 3") == (3, "it's\né\n")
        assert box.read("./copy") == content
        for path in ("missing", "a b"):
            with pytest.raises(FileNotFoundError):
                box.read(path)
        for path in ("/etc/passwd", "a/../../b", ""):
            with pytest.raises(ValueError, match="within the working folder"):
                box.write(path, b"")
        assert box.run("a\0b").code == 126


def test_a_fork_and_a_checkpoint_leave_the_original_alone_and_a_pause_keeps_it(kind):
    box = kind(Limits(seconds=60)).start()
    box.run("echo 'cat note' > show; chmod +x show; echo 1 > note")
    saved = json.dumps(box.checkpoint())
    with box.fork() as fork:
        assert fork.run("echo 2 > note; ./show; rm show").output == "2\n"
    assert box.run("./show; echo 3 > note").output == "1\n"
    for handle, note in ((json.dumps(box.pause()), "3\n"), (saved, "1\n"), (saved, "1\n")):
        with kind(Limits(seconds=60)).resume(json.loads(handle)) as back:
            assert back.run("./show; echo 4 > note").output == note
    with pytest.raises(SandboxUnavailable, match="saved by"):
        kind().resume(json.loads(saved) | {"version": 99})


@pytest.mark.parametrize(
    ("limit", "changes", "command"),
    [
        ("time", {"seconds": 0.3}, "timeout 60 sh -c 'while :; do :; done'"),
        ("output", {}, "yes | head -c 99999"),
    ],
)
def test_time_and_output_are_limited(kind, limit, changes, command):
    with kind(Limits(**PATIENT | changes)).start() as box, pytest.raises(LimitExceeded, match=limit):
        box.run(command)


HOLD = "; import time; time.sleep(30)"


@pytest.mark.parametrize(
    ("limit", "command"),
    [
        ("processes", "for i in $(seq 12); do sleep 30 & done; wait"),
        ("processes", python("import threading as t; [t.Timer(30, id).start() for _ in range(10)]" + HOLD)),
        ("memory", python("x = b'a' * 2**27" + HOLD)),
        ("memory", f"for i in 1 2 3; do {python('x = bytes([1]) * 2**26' + HOLD)} & done; wait"),
        ("memory", python("import mmap; x = mmap.mmap(-1, 2**28); x[::4096] = bytes(2**16)" + HOLD)),
        ("disk", "head -c 4M /dev/zero > a"),
        ("disk", "head -c 4M /dev/zero > /tmp/a; sleep 30"),
        ("disk", "head -c 4M /dev/zero > /dev/shm/a; sleep 30"),
        ("disk", "truncate -s 1G a"),
        ("disk", "head -c 1M /dev/zero > a; ln a b; ln a c"),
        ("disk", "touch $(seq 100)"),
    ],
)
def test_processes_memory_and_disk_are_limited(box, limit, command):
    with pytest.raises(LimitExceeded, match=limit):
        box.run(command)


def test_the_kernel_stops_what_is_quicker_than_the_watch(box, monkeypatch):
    monkeypatch.setattr(jail, "_passed", lambda *_: None)
    forks = "import os, time\nfor n in range(40):\n    os.fork() or (time.sleep(30), os._exit(0))"
    assert "BlockingIOError" in box.run(python(forks)).output
    assert "MemoryError" in box.run(python("bytes([1]) * 2**29")).output
    for call in ("os.memfd_create('a')", "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)"):
        assert "PermissionError" in box.run(python(f"import os, socket; {call}")).output
    assert "memfd" not in box.run("ls -l /proc/1/fd").output
    assert box.run("touch /a || touch /dev/a || touch /usr/lib/a || unshare -U true").code


def test_the_hosts_files_environment_and_servers_are_out_of_reach(box, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("swordfish")
    monkeypatch.setenv("K3_TEST_SECRET", "swordfish")
    assert box.run(f"ln -s {secret} link; cat link {secret}").code
    assert "swordfish" not in box.run("env; cat /proc/*/environ /proc/*/cmdline").output
    with pytest.raises(FileNotFoundError):
        box.read("link")
    name = f"\0k3train-test-{os.getpid()}"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(name, family=socket.AF_UNIX) as own,
    ):
        for server in (tcp, own):
            reach = f"import socket; socket.socket({server.family}).connect({server.getsockname()!r})"
            assert "ConnectionRefusedError" in box.run(python(reach)).output
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()


def test_verifiers_are_hidden_even_among_pythons_own_files(box):
    assert box.run(python("import k3train.agents")).code and not box.run(python("import psutil")).code
    hiding = Bubblewrap(Limits(**PATIENT), hidden=[os.path.dirname(psutil.__file__)]).start()
    assert hiding.run(f"ls -A {os.path.dirname(psutil.__file__)}") == (0, "")


def test_what_the_code_does_to_its_folder_or_its_keeper_harms_nothing(box):
    assert (
        box.run("mkdir d; echo 1 > d/a; mkfifo p; chmod 0 d/a d; kill -9 1; kill -9 -1; sleep 30 &").code == 0
    )
    assert box.run("ls; cat d/a") == (0, "d\n1\n")


def test_a_forged_archive_is_never_unpacked_on_the_host(tmp_path, monkeypatch):
    member = tarfile.TarInfo(str(tmp_path / "planted")).tobuf() + bytes(1024)
    monkeypatch.setattr("k3train.agents.sandbox.bubblewrap.run_jailed", lambda *_: (None, member))
    with pytest.raises(LimitExceeded):
        Bubblewrap().start().run("true")
    assert not list(tmp_path.iterdir())


def alive(mark):
    return [x for x in psutil.process_iter(["cmdline"]) if x.info["cmdline"] == ["sleep", mark]]


def until(condition):
    deadline = time.monotonic() + 45  # Sooner than `sleep` would end by itself.
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_nothing_outlives_its_command_or_a_killed_caller(box):
    mark = f"90.{os.getpid()}"
    box.run(f"setsid sleep {mark} & sleep 0.1")
    assert not alive(mark)
    with pytest.raises(LimitExceeded):
        box.run(f"setsid sleep {mark} & sleep 0.1; yes | head -c 9999; sleep {mark}")
    assert until(lambda: not alive(mark))
    script = (
        f"from {Bubblewrap.__module__} import *; Bubblewrap(Limits(90)).start().run('setsid sleep {mark}')"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as caller:
        assert until(lambda: alive(mark))
        caller.kill()
    assert until(lambda: not alive(mark))


ADOPTING = """
import contextlib, ctypes, psutil
from k3train.agents import Bubblewrap, LimitExceeded
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # Orphans come to this process, which reaps none.
for command in ("setsid sleep 60 &", "yes | head -c 2M; sleep 60"):
    with contextlib.suppress(LimitExceeded):
        Bubblewrap().start().run(command)
print(len(psutil.Process().children()))
"""


def test_no_zombie_is_left_for_an_init_that_a_container_may_lack():
    assert subprocess.check_output([sys.executable, "-c", ADOPTING]) == b"0\n"


@pytest.mark.parametrize("script", [None, "echo 'bwrap: No permissions' >&2; exit 1"])
def test_if_it_cannot_start_nothing_is_run(tmp_path, monkeypatch, script):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxUnavailable, match="No permissions" if script else "apt-get"):
        Bubblewrap(hidden=[str(tmp_path)]).start().run(f"touch {tmp_path}/ran")
    assert not pathlib.Path(tmp_path, "ran").exists()


def test_an_e2b_server_that_fails_stops_the_run(monkeypatch):
    with standing_in(monkeypatch), pytest.raises(SandboxUnavailable, match="E2B server failed"):
        E2b(template="unknown").start()
