"""Other ways to take the same steps. Each maps a workload to `run(x0, rate, data) -> (steps, params)`."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.workloads import Workload


def optax_loop(work: Workload, factory: Callable[..., Any] = optax.sgd) -> Callable[..., Any]:
    def run(x0, rate, data):
        optimizer = factory(rate)

        def visit(count, params, memory):
            loss, grad = jax.value_and_grad(work.fun)(params, *data)
            goes_on = jnp.isfinite(loss) & (optax.tree.norm(grad) > work.tol) & (count < work.budget)
            return goes_on, count, params, grad, memory

        def move(carry):
            _, count, params, grad, memory = carry
            change, memory = optimizer.update(grad, memory, params)
            return visit(count + 1, optax.apply_updates(params, change), memory)

        return lax.while_loop(lambda carry: carry[0], move, visit(0, x0, optimizer.init(x0)))[1:3]

    return run


def optimistix_solver(work: Workload) -> Callable[..., Any]:
    import optimistix as optx

    class UntilFlat(optx.OptaxMinimiser):
        """Stops on the last gradient, which a trace with no decay keeps, in place of the last change."""

        def terminate(self, fn, y, args, options, state, tags):
            is_large = optax.tree.norm(state.opt_state[0].trace) > work.tol
            return (state.step > 0) & ~(is_large & jnp.isfinite(state.f)), optx.RESULTS.successful

    def run(x0, rate, data):
        solver = UntilFlat(optax.chain(optax.trace(0.0), optax.scale(-rate)), rtol=0, atol=0)
        found = optx.minimise(lambda x, data: work.fun(x, *data), solver, x0, data, max_steps=work.budget, throw=False)
        return found.stats["num_steps"], found.value

    return run


def jaxopt_solver(work: Workload) -> Callable[..., Any]:
    with warnings.catch_warnings(action="ignore"):  # That it is no longer maintained.
        import jaxopt

    def run(x0, rate, data):
        options = {"maxiter": work.budget, "tol": work.tol, "acceleration": False}
        params, state = jaxopt.GradientDescent(work.fun, stepsize=lambda _: rate, **options).run(x0, *data)
        return state.iter_num, params

    return run


def over_lanes(
    work: Workload, run: Callable[..., Any], in_turn: bool = False, precision: str = "default"
) -> Callable[[], Any]:
    """One compiled call for the whole sweep: by `vmap`, or one lane after another by `lax.map`."""
    starts = jax.tree.map(lambda leaf: np.repeat(leaf, len(work.rates), axis=0), work.starts)
    rates = np.resize(work.rates, len(jax.tree.leaves(starts)[0]))
    lanes = jax.device_put((starts, rates))

    @jax.jit
    def program(lanes, data):
        def one(lane):
            return run(*lane, data)

        with jax.default_matmul_precision(precision):
            return lax.map(one, lanes) if in_turn else jax.vmap(one)(lanes)

    return lambda: program(lanes, work.data)
