"""Mid-sized objectives, one of each kind that researchers bring."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from sklearn import datasets

from benchmarks.workloads import Workload


def two_peaks(p, points):
    """A mixture of two Gaussians in the plane."""
    squares = jnp.sum(jnp.square(points[:, None] - p["centres"]), axis=-1) * jnp.exp(-p["log_variances"])
    return -jax.nn.logsumexp(jax.nn.log_softmax(p["weights"]) - p["log_variances"] - squares / 2, axis=1).mean()


def swing(p):
    """A damped pendulum's angles, by the symplectic Euler method."""

    def tick(state, _):
        speed = state[1] - 0.05 * (p[0] * jnp.sin(state[0]) + p[1] * state[1])
        return (state[0] + 0.05 * speed, speed), state[0]

    return lax.scan(tick, (p[2], jnp.zeros(())), length=50)[1]


def pendulum(p, angles):
    return jnp.mean(jnp.square(swing(p) - angles))


def completion(p, table, is_seen):
    return jnp.mean(jnp.square(jnp.where(is_seen, p[0] @ p[1].T - table, 0)))


def springs(nodes, ends, lengths):
    return jnp.sum(jnp.square(jnp.linalg.norm(nodes[ends[0]] - nodes[ends[1]], axis=1) - lengths))


def pulses(angles):
    """One qubit's distance from being flipped, after a row of pulses and at several detunings."""
    up, down, detuning = jnp.ones(9, jnp.complex64), jnp.zeros(9, jnp.complex64), jnp.linspace(-0.4, 0.4, 9)
    for area, phase in angles:
        cos, sin = jnp.cos(area), jnp.sin(area) * jnp.exp(1j * phase)
        up, down = (cos * up - sin.conj() * down) * jnp.exp(1j * detuning), sin * up + cos * down
    return jnp.mean(up.real**2 + up.imag**2)


def evidence(p, times, values):
    """A Gaussian process's negative log likelihood, through LU."""
    gaps = jnp.abs(times[:, None] - times[None])
    covariance = jnp.exp(p[0] - gaps * jnp.exp(p[1])) + (0.05 + jnp.exp(p[2])) * jnp.eye(len(times))
    return (values @ jnp.linalg.solve(covariance, values) + jnp.linalg.slogdet(covariance)[1]) / (2 * len(times))


def robust_fit(w, X, y):
    return jnp.mean(jnp.log1p(jnp.square(X @ w - y)))


def convnet(p, images, labels):
    hidden = jnp.tanh(lax.conv(images, p[0], (1, 1), "SAME"))
    hidden = jnp.tanh(lax.conv(hidden, p[1], (2, 2), "SAME"))
    return jnp.mean(jnp.square(hidden.reshape(len(images), -1) @ p[2] - labels))


def self_attention(p, sequences):
    queries, keys, values = jnp.split(sequences @ p["in"], 3, axis=-1)
    mixed = jax.nn.softmax(jnp.einsum("bid,bjd->bij", queries, keys) / 5) @ values
    return jnp.mean(jnp.square(jnp.tanh(mixed) @ p["out"] - sequences[:, ::-1]))


def load() -> dict[str, Workload]:
    random, span = np.random.default_rng(3), np.geomspace

    def normal(scale: float, *shape: int) -> jax.Array:
        return jnp.float32(random.normal(0, scale, shape))

    peaks = {"centres": normal(2, 48, 2, 2), "log_variances": normal(0.1, 48, 2), "weights": normal(0.1, 48, 2)}
    points = normal(1, 150, 2) + 4 * random.integers(0, 2, (150, 1))
    table = normal(1, 24, 2) @ normal(1, 2, 18), jnp.asarray(random.random((24, 18)) < 0.6)
    ends = np.array([(i, (i + gap) % 20) for i in range(20) for gap in (1, 2, 7)]).T
    shape = normal(1, 20, 2)
    graph = jnp.asarray(ends), jnp.linalg.norm(shape[ends[0]] - shape[ends[1]], axis=1)
    times, inputs = jnp.sort(normal(2, 12)), normal(1, 8000, 6)
    images, digit = datasets.load_digits(return_X_y=True)
    digits = jnp.float32(images[:48].reshape(-1, 1, 8, 8) / 16), jnp.eye(10)[digit[:48]]
    filters = normal(0.3, 1, 6, 1, 3, 3), normal(0.1, 1, 12, 6, 3, 3), normal(0.05, 1, 192, 10)
    heads = {"in": normal(0.2, 1, 24, 72), "out": normal(0.2, 1, 24, 24)}
    suite = {
        "mixture": (two_peaks, (points,), peaks, span(0.03, 1, 10), 1e-3, 400),
        "ODE fit": (pendulum, (swing(jnp.array([4, 0.3, 1])),), normal(1, 96, 3) + 2, span(0.03, 2, 8), 1e-3, 600),
        "factorisation": (
            completion,
            table,
            (normal(0.3, 40, 24, 2), normal(0.3, 40, 18, 2)),
            span(0.3, 8, 10),
            1e-3,
            800,
        ),
        "springs": (springs, graph, normal(1, 600, 20, 2), np.array([0.04]), 1e-2, 800),
        "pulses": (pulses, (), normal(1, 128, 6, 2), span(0.02, 0.2, 6), 1e-2, 500),
        "Gaussian process": (evidence, (times, jnp.sin(times)), normal(1, 50, 3), span(0.1, 2, 8), 1e-3, 250),
        "robust fit": (
            robust_fit,
            (inputs, inputs.sum(1) + normal(1, 8000)),
            normal(1, 4, 6),
            span(0.05, 1, 12),
            1e-3,
            300,
        ),
        "CNN": (convnet, digits, filters, span(0.01, 0.3, 12), 1e-3, 30),
        "attention": (self_attention, (normal(1, 20, 12, 24),), heads, span(0.1, 10, 12), 1e-3, 150),
    }
    return {name: Workload(*row) for name, row in suite.items()}
