"""The hardware and the versions that a part's figures belong to."""

import importlib.metadata
import os
import pathlib
import platform
import shutil
import subprocess
from collections.abc import Iterator

import jax

import k3train
from acceptance.job import Figures, Job

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "triton", "jax-triton", "libtpu")


def _said(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if done.returncode else done.stdout.strip().partition("\n")[0]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def run(job: Job, figures: Figures) -> Iterator[str]:
    device, root = jax.devices()[0], str(pathlib.Path(k3train.__file__).parents[1])
    figures.update(
        platform=device.platform,
        device=device.device_kind,
        devices=jax.device_count(),
        driver=_said("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        runtime=device.client.platform_version,
        system=f"{platform.system()} {platform.machine()}",
        cores=os.cpu_count(),
        commit=_said("git", "-C", root, "describe", "--always", "--dirty"),
        versions={"k3train": k3train.__version__, "python": platform.python_version()}
        | {package: version for package in _PACKAGES if (version := _version(package))},
    )
    if figures["driver"] and device.platform == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        yield (
            "This machine has an NVIDIA GPU, but JAX does not see it. Install the `cuda` extra (`cuda12` for "
            "a driver older than 580), or set JAX_PLATFORMS=cpu to check the CPU."
        )
