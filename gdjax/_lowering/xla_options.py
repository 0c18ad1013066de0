"""The options that a stage is compiled with on a CPU. Each one changes the time, and at most the rounding."""

import math
from typing import cast

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from gdjax._lowering.one_kernel import needs_no_library
from gdjax._lowering.strategy import Strategy
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import widened

Options = dict[str, str | int]

_LIBRARY = "xla_cpu_experimental_ynn_fusion_type"
# Under JAX 0.12, the library's reductions take more memory with each round of a loop.
_ONLY_PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
_SHORT_SUM = 32  # XLA makes no tree of these.
_LONGEST_PLAIN_SUM = 2**17  # In float32, a plain sum of this many equal terms may be off by 1e-4.


def compile_with(lowered: jax.stages.Lowered, options: Options) -> jax.stages.Compiled:
    try:
        return lowered.compile(cast(dict[str, str | bool], options))
    except jax.errors.JaxRuntimeError:  # XLA drops options in time. Without them, the code is only slower.
        return lowered.compile()


def for_cpu(stage: str, plan: Strategy, has_minibatches: bool, program: Jaxpr, is_outlined: bool) -> Options:
    # The search for a minimum needs the last digits of a sum, and training on batches does not.
    longest = _LONGEST_PLAIN_SUM if has_minibatches and "review" not in stage else _SHORT_SUM
    equations = list(jaxprs.equations(program))
    has_plain_sums = all(_may_be_plain(eqn, longest) for eqn in equations)
    if plan.outlines_loss and "review" not in stage and (is_outlined or not has_plain_sums):
        return {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}  # The library suits these.
    skipped = {
        # It makes several slow kernels of each reduction.
        "tree_reduction_rewriter": has_plain_sums,
        # Under JAX 0.10 it drops barriers before they have had any effect, but one kernel cannot hold them there.
        "cse_barrier_expander": not (plan.one_kernel and all(map(needs_no_library, equations))),
        "cpu-parallel-task-assigner": plan.fills_cores,
    }
    options: Options = {
        "xla_cpu_prefer_vector_width": 512,
        # One kernel cannot call XLA's library fusions, and they are slow along lanes.
        _LIBRARY: _ONLY_PRODUCTS if plan.library and not plan.one_kernel else "",
        "xla_backend_optimization_level": _level(stage, plan),
        "xla_disable_hlo_passes": ",".join(name for name, is_skipped in skipped.items() if is_skipped),
    }
    # The older emitters compile in two thirds of the time.
    if (stage != "advance" or plan.brief_steps) and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def _level(stage: str, plan: Strategy) -> int:
    if plan.brief_steps:
        return 0
    if plan.brief_ends and (stage in ("begin", "finish") or (stage != "advance" and plan.capacity == 1)):
        return 0
    # For these, a higher level only compiles longer.
    return 1 if "review" in stage or (plan.library and not plan.elementwise) else 3


def _may_be_plain(eqn: JaxprEqn, longest: int) -> bool:
    """A plain sum is vectorised only along the last axis. In bfloat16 it stops growing at 256 equal terms."""
    if eqn.primitive.name != "reduce_sum":
        return True
    terms, axes = jaxprs.aval(eqn.invars[0]), eqn.params["axes"]
    is_rounded = widened(terms.dtype) != terms.dtype
    most = longest if terms.ndim - 1 in axes and not is_rounded else _SHORT_SUM
    return math.prod(terms.shape[axis] for axis in axes) <= most
