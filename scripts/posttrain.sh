#!/usr/bin/env bash
# The whole post-training chain on a small model, into runs/posttrain. If stopped, run it again.
set -euo pipefail
source "$(dirname "$0")/env.sh" ""
out=runs/posttrain

train() {
    echo "== $1 (at $SECONDS s)"
    k3train train --workdir "$out/$1" "${@:2}"
}

python scripts/posttrain_data.py $out/data
chats=--config.data.path=$out/data/conversations.jsonl
train base --config chat_base --config.data.path=$out/data/documents.jsonl \
    --config.data.tokenizer=$out/data/tokenizer.json
train sft --config sft --init-from $out/base $chats

# One teacher for each domain and effort. Lower efforts go on from the one above, under a shrinking budget.
budget=(--config rl --config.rl.reference=$out/sft)
train rl "${budget[@]}" --init-from $out/sft --config.rl.budget=6
train rl-high "${budget[@]}" --init-from $out/rl --config.rl.budget_start=6 --config.rl.budget=2.5
train rl-low "${budget[@]}" --init-from $out/rl-high --config.rl.budget_start=2.5 --config.rl.budget=1
train rl-sorting --config rl --init-from $out/sft --config.rl.environment=sorting
train rl-lookup --config rl --init-from $out/sft --config.rl.environment=lookup

train distill --config distill --init-from $out/sft
train draft --config draft --init-from $out/distill $chats
[[ -d $out/export ]] || k3train export $out/distill --out $out/export --format mxfp4

echo "== results (at $SECONDS s)"
python scripts/posttrain_results.py $out
for run in distill draft; do
    echo "Drafting with the MTP layer of $run:"
    python scripts/bench_draft.py $out/$run --chat --data $out/data/held_out.jsonl --prompts 60 --draft-tokens 4
done
echo "== done (at $SECONDS s)"
