#!/usr/bin/env bash
# Trains the `tiny` preset into runs/tiny and prints a sample.
# Arguments are overrides such as --config.train.steps=100; paths in them start from the checkout.
set -euo pipefail
source "$(dirname "$0")/env.sh" ""

k3train train --config tiny "$@" --workdir runs/tiny
printf '\nSample:\n'
k3train generate runs/tiny --prompt $'class Reader:\n    def __init__(self' --max-tokens 220 --temperature 0.6
