"""XLA's own compiler for an H100, which needs no card, and a count of what its loops launch. Nothing is run."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import topologies

MEMORY_BYTES = 84_942_979_072
OPTIONS = {"xla_gpu_autotune_level": 0}  # Autotuning needs a card, so a real one may pick other kernels for products.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "device_memory_size": MEMORY_BYTES,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "dnn_version": '"9.10.0"',
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
    **{f"block_dim_limit_{axis}": limit for axis, limit in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
}
_NO_LAUNCH = ("bitcast", "constant", "get-tuple-element", "parameter", "tuple")


@functools.cache
def device() -> jax.Device:
    card = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    target = f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {card} }}'
    return topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=target).devices[0]


class Launches(NamedTuple):
    kernels: float = 0  # Library calls and copies on the device count too.
    waits: float = 0  # The host reads each branch's choice, and each condition of a loop of unknown length.

    def plus(self, other: "Launches", times: float = 1) -> "Launches":
        return Launches(self.kernels + times * other.kernels, self.waits + times * other.waits)


def launches(compiled: jax.stages.Compiled, passes: Sequence[int]) -> Launches:
    """Of one call. A loop of unknown length that lies inside `i` others makes `passes[i]` passes, or else one."""
    computations, name = {}, ""
    for line in compiled.as_text().splitlines():
        if head := re.match(r"(ENTRY )?%([\w.-]+) .*\{$", line):
            computations[name := "ENTRY" if head[1] else head[2]] = []
        elif operation := re.match(r" +(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\(.*?\)(.*)", line):
            computations[name].append(operation.groups())

    def count(name: str, passes: Sequence[int]) -> Launches:
        total = Launches()
        for operation, details in computations[name]:
            callees = re.findall(r"%([\w.-]+)", details.partition("metadata=")[0].partition("control-pred")[0])
            if operation == "while" and (known := re.search(r'"known_trip_count":\{"n":"(\d+)"', details)):
                total = total.plus(count(callees[1], passes), int(known[1]))
            elif operation == "while":
                times, test = passes[0] if passes else 1, count(callees[0], passes[1:]).plus(Launches(waits=1))
                total = total.plus(test, times + 1).plus(count(callees[1], passes[1:]), times)
            elif operation in ("conditional", "call"):
                total = total.plus(max(count(callee, passes) for callee in callees))
                total = total.plus(Launches(waits=operation == "conditional"))
            elif operation not in _NO_LAUNCH:
                total = total.plus(Launches(kernels=1))
        return total

    return count("ENTRY", passes)
