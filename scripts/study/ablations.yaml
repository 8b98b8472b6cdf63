# One change at a time from the `english` preset: Per-Head Muon, cosine, 3 KDA layers to 1 MLA, AttnRes.
tune: {optimizer.peak_lr: [5e-3, 1e-2, 2e-2]}
widen: 2
seeds: [0, 1, 2]
repeat: best
arms:
  baseline:
  adamw: {optimizer.name: adamw, tune: {optimizer.peak_lr: [2.5e-3, 5e-3, 1e-2]}}
  wsd: {optimizer.schedule: wsd, tune: {optimizer.peak_lr: [2.5e-3, 5e-3, 1e-2]}}
  mla_only: {model.full_attn_interval: 1}
  plain_residuals: {model.attention_residuals: false}
