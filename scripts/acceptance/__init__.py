"""The parts of `scripts/accept.sh`. docs/cluster.md has a row for each, which says what it checks."""

# Each is a module here with `run(job, figures)`, which fills in `figures` and yields each problem it finds.
PARTS = ("kernels", "train", "bench", "generate", "rates", "peer")
