"""Whole scripts on a pretrained model, each in a fresh process, beside the loop that a researcher would write.

The sweeps are those of `examples/minilm.py`. The loop trains one rate at a time on the same batches, with the same
validation, and keeps the winner's weights. The two must find the same validation loss before a time counts.
"""

import resource
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
import optax

import gdjax
from examples import minilm


def by_hand(method: str) -> float:
    start, held_out = minilm.pretrained(has_adapters=method == "lora"), minilm.sentences(slice(10, None))
    batches = gdjax.minibatches(jax.device_put(minilm.sentences(slice(10))), minilm.BATCH, jax.random.key(0))
    frozen = jax.device_put({"encoder": start.pop("encoder")} if method == "lora" else {})

    def step(params, memory, rate, count, frozen):
        grad = jax.grad(lambda params: minilm.loss(params | frozen, batches.at(count)))(params)
        updates, memory = optax.adam(rate).update(grad, memory)
        return optax.apply_updates(params, updates), memory

    step, validate = jax.jit(step, donate_argnums=(0, 1)), jax.jit(minilm.metrics)
    begin, best = jax.jit(lambda params: (params, optax.adam(1.0).init(params))), (np.inf, None)
    for rate in minilm.RATES[method]:
        params, memory = begin(start)
        for count in range(minilm.STEPS + 1):
            if count % (minilm.STEPS // 2) == 0:
                score = float(validate(params | frozen, held_out)["val"])
            if count < minilm.STEPS:
                params, memory = step(params, memory, rate, count, frozen)
        best = min(best, (score, params), key=lambda pair: pair[0])
    return best[0]


def with_gdjax(method: str) -> float:
    return float(minilm.sweep(method).best().metrics["val"])


def with_checkpoint(method: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return float(minilm.sweep(method, checkpoint=f"{folder}/runs.npz").best().metrics["val"])


SIDES = {"the loop": by_hand, "gdjax": with_gdjax, "gdjax with a checkpoint": with_checkpoint}


def in_process(method: str, side: str) -> tuple[float, float, float]:
    """The answer, the seconds, and the peak memory in GB."""
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.scripts", method, side])
    answer, peak = map(float, output.split())
    return answer, time.perf_counter() - started, peak


def main() -> None:
    minilm.hf_hub_download(minilm.MODEL, "model.safetensors")
    print(f"JAX {jax.__version__}\n\n| MiniLM |", " | ".join(SIDES), "|\n|", "--- | " * (len(SIDES) + 1))
    for method in minilm.RATES:
        rows = [in_process(method, side) for side in SIDES]
        np.testing.assert_allclose([answer for answer, _, _ in rows], rows[0][0], rtol=0.05)
        print(
            f"| {method} |", " | ".join(f"{seconds:.0f} s, {peak:.1f} GB" for _, seconds, peak in rows), "|", flush=True
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(SIDES[sys.argv[2]](sys.argv[1]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
    else:
        main()
