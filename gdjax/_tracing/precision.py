"""The precision of matrix products. A GPU's default, TF32, is quick, but leaves a floor of 1e-3 in the gradient."""

from contextlib import AbstractContextManager

import jax


def precision(is_exact: bool, platform: str) -> AbstractContextManager[object]:
    """The user's own setting stands. A CPU is always exact, and asking makes it sum long products in a slow order."""
    wanted = "highest" if is_exact and platform != "cpu" else "default"
    return jax.default_matmul_precision(jax.default_matmul_precision.value or wanted)
