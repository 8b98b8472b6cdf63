"""Times each host's matmuls and links, and names the hosts that are slower than the rest."""

import collections
import functools
import math
import socket
import statistics
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from k3train.planning.peak import measure_peak
from k3train.runtime import hosts
from k3train.trainer.cluster.collectives import on_each_device

# Shares of the median under which a host is slow. Links vary more than chips do.
_SLOW_MATMUL, _SLOW_LINK = 0.75, 0.5


class Speed(NamedTuple):
    """Of one process."""

    host: str
    flops: float
    """A second, on its slowest device."""
    link: float
    """Bytes a second that each of its devices sends, while all do."""


def pairings(places: list[tuple[str, int]]) -> list[list[tuple[int, int]]]:
    """Rounds in which devices swap data, given each one's host and process.

    Hosts form a ring and swap with one neighbour at a time, so only a slow host is slow in every round. On
    one host its processes do, and in one process its devices.
    """
    for depth in (1, 2):
        if len(sizes := collections.Counter(place[:depth] for place in places)) > 1:
            break
    order = sorted(range(len(places)), key=places.__getitem__)
    ring = np.reshape(order, (-1, math.gcd(*sizes.values()) if len(sizes) > 1 else 1)).tolist()
    rounds: list[list[tuple[int, int]]] = [[], [], []]
    for at in range(count if (count := len(ring)) > 2 else 1):
        for a, b in zip(ring[at], ring[(at + 1) % count], strict=True):
            rounds[2 if count % 2 and at == count - 1 else at % 2] += [(a, b), (b, a)]
    return [pairs for pairs in rounds if pairs]


def link_speed(mesh: Mesh, names: list[str], options: dict[str, Any]) -> float:
    devices = list(mesh.devices.flat)
    size = 2**20 if devices[0].platform == "cpu" else 2**26
    spread, zeros = NamedSharding(mesh, PartitionSpec(mesh.axis_names)), np.zeros((1, size // 512, 128), "f4")
    x = jax.make_array_from_callback((mesh.size, *zeros.shape[1:]), spread, lambda _: zeros)
    seconds = []
    for pairs in pairings([(names[device.process_index], device.process_index) for device in devices]):
        swap = functools.partial(jax.lax.ppermute, axis_name=mesh.axis_names, perm=pairs)
        compiled = on_each_device(swap, mesh).lower(x).compile(options)
        takes_part = any(devices[a].process_index == jax.process_index() for a, _ in pairs)
        for _ in range(5):  # The first connects the partners, and brings them into step.
            start = time.perf_counter()
            compiled(x).block_until_ready()
            seconds += [time.perf_counter() - start] * takes_part
    return size / min(seconds, default=math.inf)


def measure(mesh: Mesh, dtype: DTypeLike, options: dict[str, Any]) -> dict[int, Speed]:
    """By process. All hosts must call it."""
    names = hosts.gather(socket.gethostname())
    size = 512 if mesh.devices.flat[0].platform == "cpu" else 8192
    flops = [measure_peak(device, jnp.dtype(dtype), 5, size) for device in mesh.local_devices]
    found = hosts.gather((min(flops, default=0), link_speed(mesh, names, options)))
    return {index: Speed(names[index], *figures) for index, figures in enumerate(found) if figures[0]}


def _text(flops: float, link: float) -> tuple[str, str]:
    return f"matmuls at {flops / 1e9:,.0f} GFLOP/s", f"links at {link / 1e9:,.2f} GB/s"


def judge(speeds: dict[int, Speed]) -> tuple[str, list[str]]:
    """The median speeds, and a line for each slow host."""
    flops = statistics.median_high(speed.flops for speed in speeds.values())
    link = statistics.median_high(speed.link for speed in speeds.values())
    slow: dict[tuple[str, int], str] = {}
    for process, speed in speeds.items():
        shares = speed.flops / flops, speed.link / link
        for kind, least in enumerate((_SLOW_MATMUL, _SLOW_LINK)):
            if shares[kind] < least:
                figure = f"{_text(speed.flops, speed.link)[kind]}, {shares[kind]:.0%} of the median"
                slow.setdefault((speed.host, kind), f"{speed.host} (process {process}) is slow: {figure}.")
    return " and ".join(_text(flops, link)), list(slow.values())
