"""Time sweeps beside hand-written optax loops, Optimistix and JAXopt, on JAX's default device.

Answers are checked before any time is shown. Ratios are a rival's time over gdjax's, so above 1 gdjax is ahead.
The headline, `best`, is against the quicker of the two optax loops, and `first` is the same for the first call.
"""

import argparse
import functools
import importlib.util
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from benchmarks import kinds, networks, rivals, timing, workloads
from benchmarks.networks import Network
from benchmarks.workloads import Workload
from gdjax._lowering import strategy

LOOPS = ["vmap", "vmap, TF32", "lax.map"]
OPTIMIZERS = {"sgd": optax.sgd, "momentum": functools.partial(optax.sgd, momentum=0.9), "adam": optax.adam}
SOLVERS = {"Optimistix": rivals.optimistix_solver, "JAXopt": rivals.jaxopt_solver}


def contenders(work: Workload, optimizer: str, with_solvers: bool = True) -> dict[str, Any]:
    factory = OPTIMIZERS[optimizer]
    loop = rivals.optax_loop(work, factory)
    calls = {"gdjax": lambda: work.sweep(optimizer=None if optimizer == "sgd" else factory)}
    if jax.default_backend() == "cpu":
        calls |= {"vmap": rivals.over_lanes(work, loop), "lax.map": rivals.over_lanes(work, loop, in_turn=True)}
    else:  # One lane at a time would take a GPU hours.
        calls |= {
            "vmap": rivals.over_lanes(work, loop, precision="highest"),
            "vmap, TF32": rivals.over_lanes(work, loop),
        }
    for name, solver in SOLVERS.items():
        if with_solvers and optimizer == "sgd" and importlib.util.find_spec(name.lower()):
            calls[name] = rivals.over_lanes(work, solver(work))
    return calls


def agreement(work: Workload, runs: Any, steps: Any, params: Any) -> float:
    """The share of gdjax's runs that a rival ends alike: as converged or not, and if so in as many steps."""
    losses = jax.vmap(lambda x: work.fun(x, *work.data))(params)
    has_converged = (np.asarray(steps) < work.budget) & (np.asarray(losses) <= runs.evidence.start_loss.ravel())
    is_alike = np.isclose(steps, runs.steps.ravel(), rtol=0.05, atol=2) & np.isclose(
        losses, runs.loss.ravel(), 1e-2, 1e-3
    )
    return float(np.mean(np.where(runs.converged.ravel(), is_alike, ~has_converged)))


def measure(
    name: str, work: Workload | Network, optimizer: str, with_solvers: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """The warm times and the first calls' times."""
    calls = work.contenders() if isinstance(work, Network) else contenders(work, optimizer, with_solvers)
    first = {who: timing.once(call) for who, call in calls.items()}
    ours, *others = (answer for answer, _ in first.values())
    for who, theirs in zip(list(calls)[1:], others, strict=True):
        share = networks.agreement(ours, theirs) if isinstance(work, Network) else agreement(work, ours, *theirs)
        if share < 0.9 and who != "vmap, TF32":  # That one cannot reach a tight tolerance, and is timed as it is.
            raise SystemExit(f"{name}: only {share:.0%} of the runs agree with {who}")
    return timing.best_times(calls), {who: seconds for who, (_, seconds) in first.items()}


def thinned(work: Workload | Network) -> Workload | Network:
    """At most 64 runs. The GPU's one kernel is slow on a CPU, where thousands would take minutes."""
    if isinstance(work, Network):
        return work
    starts, rates = jax.tree.map(lambda leaf: leaf[:8], work.starts), work.rates[:: -(len(work.rates) // -8)]
    return work._replace(starts=starts, rates=rates)


def quicker_loop(times: dict[str, float]) -> float:
    return min(times.get(loop, np.inf) for loop in LOOPS)


def chart(times: dict[str, dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(11, 4.5), layout="constrained")
    others = list(dict.fromkeys(who for row in times.values() for who in row))[1:]
    for index, who in enumerate(others):
        places = np.arange(len(times)) + (index - (len(others) - 1) / 2) * 0.8 / len(others)
        ax.bar(
            places, [row.get(who, np.nan) / row["gdjax"] - 1 for row in times.values()], 0.8 / len(others), 1, label=who
        )
    ax.axhline(1, color="black", linewidth=0.8)
    ax.set(yscale="log", ylabel="time, as a multiple of gdjax's", title=f"Warm sweeps, JAX {jax.__version__}")
    ax.set_xticks(range(len(times)), list(times), rotation=35, ha="right", fontsize="small")
    ax.yaxis.set_major_formatter("{x:g}x")
    ax.legend(ncols=2)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the workloads whose names begin so")
    parser.add_argument("--scale", type=int, default=1, help="multiply the number of starts")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="sgd")
    parser.add_argument("--chart", help="write a bar chart to this file")
    parser.add_argument("--gpu", metavar="FILE", help="run the GPU's suite, and write its table to this file")
    options = parser.parse_args()
    has_card = jax.default_backend() != "cpu"
    classics, lines = workloads.load(options.scale * (32 if options.gpu and has_card else 1)), [timing.setting(), ""]
    suite = networks.load() | classics | ({} if options.gpu else kinds.load())
    chosen = {n: w for n, w in suite.items() if n.startswith(tuple(options.names or [""]))}
    if not chosen:
        parser.error(f"no workload begins with {options.names}")
    if options.gpu and not has_card:
        lines += ["There is no card, so the GPU's strategy runs on the CPU, and the times say nothing.", ""]
        chosen, choose = {name: thinned(work) for name, work in chosen.items()}, strategy.choose
        strategy.choose = lambda profile, lanes, _, *rest: choose(profile, lanes, "gpu", *rest)
    others = [*(LOOPS[:2] if has_card else LOOPS[::2]), *([] if options.gpu else SOLVERS)]
    lines += [f"| workload | gdjax | best | first | {' | '.join(others)} |", "|" + " --- |" * (len(others) + 4)]
    print(*lines, sep="\n")
    times = {}
    for name, work in chosen.items():
        warm, first = measure(name, work, options.optimizer, with_solvers=name in classics and not options.gpu)
        ratios = [quicker_loop(row) / row["gdjax"] for row in (warm, first)]
        ratios += [warm[who] / warm["gdjax"] if who in warm else None for who in others]
        cells = " | ".join("" if ratio is None else f"{ratio:.3g}x" for ratio in ratios)
        lines.append(f"| {name} | {warm['gdjax'] * 1e3:,.0f} ms | {cells} |")
        print(lines[-1], flush=True)
        times[name] = warm
        if options.gpu:
            Path(options.gpu).write_text("\n".join(lines) + "\n")
    if options.chart:
        chart(times, options.chart)


if __name__ == "__main__":
    main()
