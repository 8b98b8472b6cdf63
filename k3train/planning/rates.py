"""Rates that replace the assumed ones: those that `scripts/accept.sh` measured, and the user's own."""

import json
import math
import pathlib
from collections.abc import Mapping
from typing import Any

from k3train.console import log
from k3train.core.hardware import ARITHMETIC, CPU, Hardware, Rates, hardware_of
from k3train.errors import InputError


def checked(rates: Mapping[str, Any], hardware: Hardware, source: str) -> Rates:
    for name, rate in rates.items():
        if name not in CPU.rates:
            raise InputError(f"{source}: there is no rate {name!r}; the rates are {', '.join(CPU.rates)}")
        if type(rate) not in (int, float) or not 1 <= rate < math.inf:
            raise InputError(f"{source}: the rate {name} must be a positive number, at least 1, not {rate!r}")
        if name in ARITHMETIC and hardware is not CPU and rate > hardware.peak_flops:
            raise InputError(
                f"{source}: the rate {name} is above the hardware's peak, {hardware.peak_flops:.3g}"
            )
    return dict(rates)


def measured_rates(path: pathlib.Path, hardware: Hardware) -> Rates:
    try:
        file = json.loads(path.read_bytes())
        part, kind = file["parts"]["rates"], (file["format"], file["format_version"])
        rates = dict(part["figures"]) if part["passed"] and kind == ("k3train-acceptance", 1) else {}
        platform, device = part["machine"]["platform"], part["machine"]["device"]
    except OSError as error:
        raise InputError(f"--rates: {error}") from error
    except (ValueError, LookupError, TypeError):
        rates = {}
    if not rates:
        raise InputError(f"--rates: {path} holds no measured rates. `scripts/accept.sh rates` writes them.")
    if platform != hardware.platform or hardware_of(device) not in (None, hardware):
        raise InputError(f"--rates: {path} was measured on {device}, which --hardware does not name")
    if platform != "cpu" and not hardware_of(device):
        log.warning(f"--rates: {path} was measured on {device}, which may not be what --hardware names.")
    return checked(rates, hardware, f"--rates: {path}")
