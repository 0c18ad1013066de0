"""A Gaussian process over the cube of settings, with one more input: whether a run was short.

SciPy is imported where it is used, so that scripts that do not tune do not wait for it.
"""

from typing import NamedTuple

import numpy as np

# The prior of the kernel's logarithms, as (mean, deviation): each length, then the rest of `_Kernel` in its order.
_LENGTH, _REST = (np.log(0.6), 1), np.c_[np.log([1.5, 0.15, 0.5]), [0.5, 0.7, 0.8]]


class _Kernel(NamedTuple):
    """Matern 5/2 in the settings. Short and full runs correlate by `exp(-gap)`."""

    lengths: np.ndarray
    height: float
    noise: float
    gap: float

    @classmethod
    def of(cls, logarithms: np.ndarray) -> "_Kernel":
        return cls(np.exp(logarithms[:-3]), *np.exp(logarithms[-3:]))

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        from scipy.spatial.distance import cdist

        r = np.sqrt(5) * cdist(first[:, :-1] / self.lengths, second[:, :-1] / self.lengths)
        differ = first[:, -1:] != second[:, -1]
        return self.height**2 * (1 + r + r**2 / 3) * np.exp(-r - self.gap * differ) + 1

    def slopes(self, squares: np.ndarray) -> np.ndarray:
        """The covariance's derivative by each logarithm, given the squared distances along each input."""
        scaled, differ = 5 * squares[:-1] / self.lengths[:, None, None] ** 2, squares[-1]
        r = np.sqrt(scaled.sum(axis=0))
        decay = self.height**2 * np.exp(-r - self.gap * differ)
        matern = decay * (1 + r + r**2 / 3)
        by_noise = 2 * self.noise**2 * np.eye(len(r))
        return np.stack([*(decay * (1 + r) / 3 * scaled), 2 * matern, by_noise, -self.gap * differ * matern])


class GaussianProcess:
    """Each row of the inputs ends with 1 for a short run, or 0. The values are standardised."""

    def __init__(self, inputs: np.ndarray, values: np.ndarray, kernel: _Kernel | None = None) -> None:
        from scipy.linalg import cho_factor

        self.inputs, self.values = inputs, values
        self.kernel = kernel or _most_probable(inputs, values)
        self._factor = cho_factor(self.kernel(inputs, inputs) + self.kernel.noise**2 * np.eye(len(inputs)), lower=True)

    def predict(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation, without the noise."""
        from scipy.linalg import solve_triangular

        whitened = solve_triangular(self._factor[0], np.c_[self.values, self.kernel(self.inputs, inputs)], lower=True)
        variance = self.kernel.height**2 + 1 - np.einsum("ij,ij->j", whitened[:, 1:], whitened[:, 1:])
        return np.einsum("i,ij->j", whitened[:, 0], whitened[:, 1:]), np.sqrt(np.maximum(variance, 1e-18))

    def believing(self, inputs: np.ndarray) -> "GaussianProcess":
        """As if runs at `inputs` had scored as predicted. The next run of a round then goes elsewhere."""
        values = np.r_[self.values, self.predict(inputs)[0]]
        return GaussianProcess(np.vstack([self.inputs, inputs]), values, self.kernel)


def _most_probable(inputs: np.ndarray, values: np.ndarray) -> _Kernel:
    from scipy.linalg import cho_factor, cho_solve
    from scipy.optimize import minimize

    means, deviations = np.vstack([np.tile(_LENGTH, (inputs.shape[1] - 1, 1)), _REST]).T
    squares, identity = (inputs.T[:, None] - inputs.T[..., None]) ** 2, np.eye(len(inputs))

    def surprise(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior. Its slope along a change `dK` of the covariance is `tr((1/K - w w') dK) / 2`."""
        kernel, prior = _Kernel.of(logarithms), (logarithms - means) / deviations
        factor = cho_factor(kernel(inputs, inputs) + kernel.noise**2 * identity, check_finite=False)
        inverse = cho_solve(factor, identity, check_finite=False)
        weights = inverse @ values
        slopes = np.einsum("ij,kij->k", inverse - np.outer(weights, weights), kernel.slopes(squares)) / 2
        return (values @ weights + prior @ prior) / 2 + np.log(np.diag(factor[0])).sum(), slopes + prior / deviations

    bounds = np.c_[means - 4 * deviations, means + 4 * deviations]
    return _Kernel.of(minimize(surprise, means, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-4}).x)
