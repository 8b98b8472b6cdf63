#!/usr/bin/env bash
# Runs the study on English text into runs/study, and copies its plots to docs/plots. If stopped, run it again.
# Usage: scripts/study.sh [ablations|scaling] [arguments of k3train sweep]
set -euo pipefail
source "$(dirname "$0")/env.sh" ""

parts=(ablations scaling)
if [[ ${1:-} == ablations || ${1:-} == scaling ]]; then
    parts=("$1")
    shift
fi

python scripts/english.py runs/english
mkdir -p docs/plots runs/study
for part in "${parts[@]}"; do
    if [[ $part == ablations ]]; then
        plots=(arms curves tuning-optimizer.peak_lr) every=300
    else
        plots=(scaling tuning-optimizer.peak_lr) every=1800
    fi
    COLUMNS=130 k3train sweep --config english --config.eval.every=$every --file "scripts/study/$part.yaml" \
        --workdir "runs/study/$part" --jobs 2 "$@" | tee "runs/study/$part.txt"
    for plot in "${plots[@]}"; do
        if [[ -f runs/study/$part/plots/$plot.png ]]; then
            cp "runs/study/$part/plots/$plot.png" "docs/plots/$part-${plot%%-*}.png"
        fi
    done
done
