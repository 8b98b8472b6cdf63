"""The parts of `scripts/accept.sh`. docs/acceptance.md says what they check, and how to add one."""

# Each is a module here with `run(job, figures)`, which fills in `figures` and yields each problem it finds.
PARTS = ("kernels", "train", "bench", "generate")
