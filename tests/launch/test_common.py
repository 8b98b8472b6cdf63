"""What holds for every launcher."""

import fcntl
import re
import sys

import pytest

OPTIONS = {
    "local": ["--processes", "2"],
    "slurm": ["--nodes", "2", "--ntasks-per-node", "4"],
    "tpu_vm": ["--tpu", "slice", "--devices", "16"],
    "jobset": ["--name=run", "--image=image", "--hosts=4", "--chips-per-host=8", "--volume=nfs:/"],
}
DEVICES = {"local": "2", "slurm": "8", "tpu_vm": "16", "jobset": "32"}
TRAIN = ["--config", "smoke", "--workdir", "/no/run"]


def started(site, launcher):
    """The arguments that each trainer received."""
    if launcher == "tpu_vm":
        with open(site.folder / "k3train.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
    if launcher == "jobset":
        command, values = site.pod()
        assert site.run(command, **values).returncode == 0
    return site.calls("train")


@pytest.mark.parametrize("printed", [False, True])
@pytest.mark.parametrize("launcher", OPTIONS)
def test_arguments_arrive_unchanged(site, awkward, launcher, printed):
    words = [*OPTIONS[launcher], "--python", sys.executable, *["--print"] * printed, "--", *awkward]
    result = site.launch(launcher, *words)
    assert site.calls("check")[0] == ["train", "--check", "--devices", DEVICES[launcher], *awkward]
    if printed:
        assert not site.calls("train") and not list(site.folder.glob("*.args"))
        result = site.run(["sh", "-c", result.stdout])
    assert result.returncode == 0, result.stderr
    calls = started(site, launcher)
    assert len(calls) == (2 if launcher == "local" else 1)
    for words in calls:
        start = words.index("--config")
        assert words[0] == "train" and words[start : start + len(awkward)] == awkward


@pytest.mark.parametrize("launcher", OPTIONS)
def test_a_bad_config_starts_nothing(site, launcher):
    check = "print('mesh.data: wrong'); sys.exit(2)"
    result = site.launch(launcher, *OPTIONS[launcher], "--", *TRAIN, CHECK=check)
    assert (result.returncode, result.stdout, result.stderr) == (2, "", "mesh.data: wrong\n")
    assert not site.calls("train") and not list(site.folder.glob("*.args"))


def test_the_check_counts_cpu_devices_and_can_be_skipped(site):
    site.launch("slurm", *OPTIONS["slurm"], "--print", "--", *TRAIN, "--cpu-devices=2")
    site.launch("slurm", *OPTIONS["slurm"], "--print", "--no-check", "--", *TRAIN)
    assert [words[:4] for words in site.calls("check")] == [["train", "--check", "--devices", "16"]]


@pytest.mark.parametrize(
    "words, message",
    [
        (["--processes", "2", *TRAIN], "end with --"),
        (["--processes", "0", "--", *TRAIN], "at least 1"),
        (["--processes", "2", "--config.train.steps=2", "--", *TRAIN], "go after --"),
        (["--processes", "2", "--", "--config", "smoke"], "--workdir"),
        (["--processes", "2", "--", *TRAIN, "--process-id=1"], "the launcher sets it"),
        (["--processes", "2", "--python", "/no/python", "--", *TRAIN], "not a program"),
    ],
)
def test_bad_usage(site, words, message):
    result = site.launch("local", *words)
    assert result.returncode == 2 and message in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("launcher", OPTIONS)
def test_the_command_is_the_script(site, launcher):
    words = [*OPTIONS[launcher], "--print", "--", "--workdir", "/no/run", "--config.train.steps", "3"]
    k3train = [sys.executable, "-P", "-m", "k3train", "launch", launcher.replace("_", "-")]
    printed = [site.run([*k3train, *words]).stdout, site.launch(launcher, *words).stdout]
    command, script = (re.sub(r"127.0.0.1:\d+", "", text) for text in printed)
    assert command == script and "--config.train.steps" in command
    assert [call[-4:] for call in site.calls("check")] == [words[-4:]] * 2


def test_the_check_reads_a_bucket_only_for_the_saved_config(site):
    for config in (["--config=smoke"], []):
        site.launch("jobset", *OPTIONS["jobset"], "--print", "--", *config, "--workdir=gs://bucket/run")
    assert ["gs://" in call[-1] for call in site.calls("check")] == [False, True]


def test_a_missing_client_is_named(site):
    result = site.launch("slurm", *OPTIONS["slurm"], "--", *TRAIN, PATH=str(site.folder))
    assert result.returncode == 2 and "sbatch is not on PATH" in result.stderr
