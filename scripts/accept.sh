#!/usr/bin/env bash
# Checks that k3train works on this machine, and writes the figures to one JSON file. See docs/cluster.md.
# Usage: scripts/accept.sh [PART...] [--out FILE] [--config.KEY=VALUE...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

needed=(jax flax grain) extras=""
if [[ -e /dev/nvidiactl && ${JAX_PLATFORMS:-} != cpu ]]; then
    needed+=(jax_plugins) extras=cuda,triton
fi
# An environment that is ready is used as it is, so that a machine with no network can run this.
has='import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))'
for python in "${PYTHON:-$root/.venv/bin/python}" "${PYTHON:-python3}" ""; do
    "$python" -c "$has" "${needed[@]}" 2>/dev/null && break
done
if [[ -z $python ]]; then
    bash -euo pipefail -c 'source "$0" "$1"' "$root/scripts/env.sh" "$extras"
    python=$root/.venv/bin/python
fi

export PYTHONPATH="$root:$root/scripts${PYTHONPATH:+:$PYTHONPATH}"
exec "$python" -m acceptance "$@"
