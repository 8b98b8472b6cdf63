#!/usr/bin/env bash
# Runs the tests. `--all` adds the long ones; other arguments go to pytest.
set -euo pipefail
extras=agents,dev,cloud,curate,eval,serve,triton,vision,wandb
if [[ " $* " == *" --all "* ]]; then
    extras+=,oracles,synthesis
fi
source "$(dirname "$0")/env.sh" "$extras"

python -m pytest -q --numprocesses "${K3TRAIN_TEST_JOBS:-2}" --dist loadfile "$@"
