"""Rosenbrock's valley: a fixed rate zigzags and then crawls. With no rate, gdjax picks its own steps."""

import jax

import gdjax

jax.config.update("jax_enable_x64", True)


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


rule = gdjax.stop.grad_norm(1e-5, ord=float("inf"))
print(gdjax.minimize(rosenbrock, [-1.2, 1], learning_rate=1e-3, stop=rule, max_steps=1e5))
print(gdjax.minimize(rosenbrock, [-1.2, 1], stop=rule))

record = gdjax.Record(params=True)
zigzag = gdjax.minimize(rosenbrock, [-1.2, 1.25], learning_rate=1.85e-3, max_steps=1e5, record=record)
ax = gdjax.plot.path(rosenbrock, zigzag)
ax.set_title(f"Rosenbrock at a fixed rate: {zigzag.steps:,} steps")
ax.figure.savefig("rosenbrock.png", dpi=130)
