"""Peak memory of `k3train export` as the model grows tenfold: python scripts/bench_export.py

It needs about 2 GB in the temporary folder, and fails if the peak grows by more than a tenth.
"""

import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile

WIDTHS = {"routed_expert_hidden_size": 256, "moe_intermediate_size": 512}
MODELS = {
    "small": {"num_hidden_layers": 4, "num_experts": 8},
    "large": {"num_hidden_layers": 12, "num_experts": 36},
}
# The source and the format. The last source is the first export.
CASES = [("run", "f32"), ("run", "bf16"), ("run", "mxfp4"), ("run-f32", "mxfp4")]
MOST_GROWTH = 1.1


def save_random_model(workdir: str, sizes: dict[str, int]) -> int:
    """Returns its number of weights."""
    import jax
    import numpy as np

    from k3train.checkpoint.checkpointer import Checkpointer
    from k3train.config.files import load_config
    from k3train.core.params import values
    from k3train.execution.model import Model
    from k3train.storage import as_path
    from k3train.tokenizers.base import ByteTokenizer

    jax.config.update("jax_platforms", "cpu")
    config = load_config("bench", {f"model.{key}": str(size) for key, size in (WIDTHS | sizes).items()})
    rng, shapes = np.random.default_rng(0), values(Model(config.model))
    weights = {path: jax.device_put(rng.random(x.shape, np.float32) - 0.5) for path, x in shapes.items()}
    with Checkpointer(as_path(workdir) / "checkpoints", config, ByteTokenizer()) as saver:
        saver.save(1, {"weights": weights}, {"step": 1})
        saver.wait()
    return sum(x.size for x in weights.values())


def export(source: str, format: str) -> dict:
    words = ["export", source, "--out", f"{source}-{format}", "--format", format, "--no-parity", "--json"]
    done = subprocess.run([sys.executable, "-m", "k3train", *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    peaks = {}
    print("| Weights | Source | Format | Written | Time | Peak memory |\n|--:|---|---|--:|--:|--:|")
    for name, sizes in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            # A process starts with its parent's peak, so this one must never hold the model.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                count = pool.apply(save_random_model, (f"{folder}/run", sizes))
            for source, format in CASES:
                result = export(f"{folder}/{source}", format)
                peaks[name, source, format] = result["peak_memory_bytes"]
                print(
                    f"| {count / 1e6:.0f} million | {'checkpoint' if source == 'run' else 'f32 export'} | "
                    f"{format} | {result['bytes'] / 1e6:,.0f} MB | {result['seconds']:.1f} s | "
                    f"{result['peak_memory_bytes'] / 2**20:.0f} MiB |",
                    flush=True,
                )
                if format != "f32":
                    shutil.rmtree(result["out"])
    growth = max(peaks["large", *case] / peaks["small", *case] for case in CASES)
    print(f"\nThe peak grows by at most {growth - 1:.1%}.")
    sys.exit(growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
