import os
import signal
import subprocess

import pytest

WORDS = ["--processes", "2", "--max-restarts=0", "--", "--config", "smoke", "--workdir", "run"]
WAIT = "print(os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture
def start(site):
    """Starts two trainers, and returns the launcher and their ids once both are waiting."""
    launchers = []

    def start(code):
        env = site.env | {"TRAIN": f"{code}\n{WAIT}"}
        launcher = subprocess.Popen(
            site.command("local", *WORDS), cwd=site.folder, env=env, stdout=subprocess.PIPE, text=True
        )
        launchers.append(launcher)
        return launcher, [int(launcher.stdout.readline().split()[1]) for _ in range(2)]

    yield start
    for launcher in launchers:
        launcher.terminate()
        launcher.stdout.close()


def test_processes_share_a_coordinator_and_their_lines_stay_whole(site):
    train = """
for _ in range(200):
    for piece in ("device ", os.environ["JAX_LOCAL_DEVICE_IDS"], "\\n"):
        os.write(2, piece.encode())
os.write(1, b"no newline")
"""
    result = site.launch("local", *WORDS, TRAIN=train)
    assert result.returncode == 0
    assert sorted(result.stderr.splitlines()) == ["[0] device 0"] * 200 + ["[1] device 1"] * 200
    assert sorted(result.stdout.splitlines()) == ["[0] no newline", "[1] no newline"]
    calls = sorted(site.calls("train"))
    address = calls[0][2]
    assert address.startswith("127.0.0.1:")
    for rank, words in enumerate(calls):
        assert words[1:7] == ["--coordinator", address, "--num-processes", "2", "--process-id", str(rank)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_signals_reach_every_trainer_as_sigterm(start, number):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    launcher, _ = start("signal.signal(signal.SIGTERM, lambda *_: (os.write(1, b'saved\\n'), os._exit(75)))")
    signal.signal(signal.SIGHUP, previous)
    launcher.send_signal(number)
    assert launcher.wait(60) == 75
    assert sorted(launcher.stdout) == ["[0] saved\n", "[1] saved\n"]


def test_a_second_interrupt_kills(start):
    launcher, _ = start("signal.signal(signal.SIGTERM, lambda *_: os.write(1, b'saving\\n'))")
    launcher.send_signal(signal.SIGINT)
    assert launcher.stdout.readline().endswith("saving\n")
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 1


def test_one_death_stops_the_rest(start):
    launcher, (victim, survivor) = start("signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    os.kill(victim, signal.SIGKILL)
    assert launcher.wait(60) == 1
    with pytest.raises(ProcessLookupError):
        os.kill(survivor, 0)


@pytest.mark.parametrize("codes, expected", [((1, 2), 2), ((3, 1), 3), ((75, 1), 1), ((0, 75), 75)])
def test_the_exit_code_is_the_cause(site, codes, expected):
    result = site.launch("local", *WORDS, TRAIN=f"sys.exit({codes}[rank])")
    assert result.returncode == expected
    if expected != 75:
        assert f"Process {codes.index(expected)} exited with {expected}" in result.stderr
