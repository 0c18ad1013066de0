"""Timing on a noisy machine: contenders take turns, and each keeps its best."""

import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import jax


def once(call: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    answer = jax.block_until_ready(call())
    return answer, time.perf_counter() - began


def best_times(calls: dict[str, Callable[[], Any]], rounds: int = 3) -> dict[str, float]:
    """Of calls that are already compiled. In each round, a quick call repeats for a fifth of a second."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            until = time.perf_counter() + 0.2
            while time.perf_counter() < until:
                times[name].append(once(call)[1])
    return {name: min(found) for name, found in times.items()}


def setting() -> str:
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("jax", "optax", "optimistix", "jaxopt") if find_spec(name)
    )
    return f"Python {platform.python_version()}, {versions}; {jax.devices()[0].device_kind}"
