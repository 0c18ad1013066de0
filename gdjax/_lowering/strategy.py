"""How to run a problem: a plain function of its size and the device."""

import math
from dataclasses import dataclass, replace

from gdjax._lowering.profile import Profile
from gdjax._lowering.rewrites import convolutions, functions, indexing, packs, products
from gdjax._lowering.rewrites.losses import Rule
from gdjax._tracing import jaxprs

_SMALL_WORK = 6000  # Up to this many operations a step, a tile's whole loop is best as one function.
_SMALL_PROGRAM = 1000  # One function of more equations than this takes XLA too long to compile.
_VECTOR_WIDTH = 128  # This is enough vectors to hide latency, and few enough to stay in the first-level cache.
_CACHE_BYTES = 2**22  # A footprint counts values that fusion never stores, so this is above a core's cache.
_TILE_BYTES = 2**28  # A tile with a larger footprint spends its time in the allocator.
_OPERATION_BYTES = 2**17  # An operation on this much takes well over the time that launching it does.
_LARGE_PRODUCT = 2**22  # A network's larger products and convolutions only get slower when they are batched.
_NARROW_LAYER = 64  # Layers up to this wide are quicker with the rows of the batch last.
_GPU_WORK = 2**31  # This many operations keep a GPU busy, and more lanes than that only make a step slower.
_BRIEF_WORK = 2**21  # Unoptimised code does this many operations in a few milliseconds.
_BRIEF_STEP = 2**15  # It takes 10,000 steps of this many in about the time that optimising them would.
_CALL_WORK = 2**30  # This many operations of one lane repay a call, so its history needs no more rows.
_HISTORY_BYTES = 2**22  # One call on a CPU may hold this much history.
_WINDOW_STEPS, _BLOCK_STEPS = 1024, 32
_WINDOW_NUMBERS, _WINDOW_WORK = 200, 1200  # A thread with more of either takes over 5 seconds to compile.
_MOST_UNCOVERED = 0.02
_CPU_RULES = convolutions.convolve, functions.log1p, indexing.by_comparison, packs.cut_at_offsets, products.as_matrices
_NETWORK_RULES = (*_CPU_RULES, products.sum_of_rows)  # For one lane.
_STAGED_WORK, _STAGED_BYTES = 2**27, 2**22  # A step of so many operations, or parameters, takes milliseconds.


@dataclass(frozen=True)
class Strategy:
    width: int  # The lanes that step together.
    tiles: int = 1  # The tiles that one call takes, one after another.
    pass_width: int = 0  # If set, about this many lanes pass over the whole data together, to stay in the cache.
    elementwise: bool = False  # Whether lanes go on the last axis, through `LanesLast`.
    rows_last: bool = False  # Whether the rows of a batch go on the last axis, through `rows_last.run`.
    rewrites: tuple[Rule, ...] = ()  # The rules for the equations of the loss.
    one_kernel: bool = False  # Whether to ask XLA for a single function.
    library: bool = False  # Whether XLA may call its library of kernels, which pays for large products.
    eager: bool = True  # Whether to look for a live lane at every step, which the cheapest steps cannot afford.
    block: int = 1  # The masked steps between two tests of the loop's condition.
    unroll: int = 1  # The steps of a block that XLA sees at once, between which it need not copy the parameters.
    window: bool = False  # Whether a block is one kernel, through `window.advance`.
    rows: int = 0  # The rows of history that one call can return.
    on_gpu: bool = False  # Then tiles narrow as lanes end, and a sum may round differently each time.
    fills_cores: bool = False  # Whether each core has lanes of its own, so that XLA need not spread an operation.
    is_inlined: bool = False  # Whether it is part of the caller's program, which has XLA's default options.
    brief_ends: bool = False  # Whether the first and last stage are too short to repay optimised code.
    brief_steps: bool = False  # The same for the steps.
    outlines_loss: bool = False  # Whether the host sequences the steps, through `staged`, and compiles the loss once.
    outlines_metrics: bool = False  # The same for the rows of history, and the metrics.

    @property
    def is_bare(self) -> bool:
        """Whether a call takes one run, whose arrays have no axis of lanes, and so can be handed on as they are."""
        return self.outlines_loss

    @property
    def capacity(self) -> int:
        return self.width * self.tiles

    def for_one_pass(self) -> "Strategy":
        """The same lanes in the tiles that suit a stage which takes no steps."""
        if self.one_kernel:  # It compiles sooner as one wide tile.
            return replace(self, width=self.capacity, tiles=1)
        fits = (width for width in range(self.pass_width or self.width, self.width) if self.width % width == 0)
        width = next(fits, self.width)
        return replace(self, width=width, tiles=self.capacity // width)

    def plain(self) -> "Strategy":
        """The same lanes under one `jax.vmap`, which is the quickest to trace."""
        return Strategy(self.capacity, rows=self.rows)

    def can_give_way_to(self, known: "Strategy") -> bool:
        """Whether a plan that is compiled already is as good, but for lanes that fill its tiles less evenly."""
        is_near = known.capacity <= 2 * self.capacity <= 4 * known.capacity and (known.width > 1) == (self.width > 1)
        sizes = {name: getattr(self, name) for name in ("width", "tiles", "rows", "brief_ends")}
        return is_near and not self.elementwise and replace(known, **sizes) == self

    def halved(self) -> "Strategy":
        if self.width > 1:
            return replace(self, width=self.width // 2)
        return replace(self, tiles=max(self.tiles // 2, 1))

    def for_lanes(self, lanes: int) -> "Strategy":
        """The narrowest of a few widths that holds `lanes`."""
        width = self.width
        while self.on_gpu and width // 8 >= max(lanes, 1) and width >= 2048:
            width //= 8
        return replace(self, width=width)


def choose(profile: Profile, lanes: int, platform: str, workers: int, free_bytes: int, epoch: int = 0) -> Strategy:
    """`free_bytes` is what one worker may use, and `epoch` is the batches in the whole data, if there are any."""
    share = math.ceil(lanes / workers)
    if platform == "cpu":
        strategy = _staged_if_slow(profile, _for_cpu(profile, lanes, share, has_minibatches=epoch > 0))
    else:
        strategy = _for_gpu(profile, share, free_bytes, has_minibatches=epoch > 0)
    most_rows = min(max(_CALL_WORK // profile.work, 64), 4096)
    history_bytes = _HISTORY_BYTES if platform == "cpu" else min(free_bytes // 16, 2**29)
    rows = profile.row_bytes and min(max(history_bytes // (profile.row_bytes * strategy.capacity), 2), most_rows)
    is_brief = platform == "cpu" and lanes * profile.work * max(epoch, 1) <= _BRIEF_WORK
    is_one_fit = lanes == 1 and profile.searches and profile.work <= _BRIEF_STEP
    return replace(
        strategy, rows=rows, fills_cores=lanes >= workers, brief_ends=is_brief, brief_steps=is_brief and is_one_fit
    )


def _staged_if_slow(profile: Profile, plan: Strategy) -> Strategy:
    """The host takes about 0.3 ms to sequence a step or a row, which must be little beside their work."""
    if plan.width == 1 and (profile.work >= _STAGED_WORK or profile.params_bytes >= _STAGED_BYTES):
        return Strategy(1, rewrites=_NETWORK_RULES, library=True, outlines_loss=True, outlines_metrics=True)
    between_rows = profile.work * plan.width * (profile.sync_period or 0)
    is_plain = plan.tiles == 1 and not plan.elementwise
    return replace(plan, outlines_metrics=profile.has_metrics and is_plain and between_rows >= _STAGED_WORK)


def _for_cpu(profile: Profile, lanes: int, share: int, has_minibatches: bool) -> Strategy:
    has_own_matrices, has_data_matrix = (n > jaxprs.SMALL_PRODUCT for n in (profile.lane_product, profile.data_product))
    is_simple = profile.uncovered <= _MOST_UNCOVERED and not (has_minibatches or profile.has_convolution)
    is_small = profile.work <= _SMALL_WORK and profile.equations <= _SMALL_PROGRAM and not profile.uncovered
    # A larger step needs the lanes to fill its rows. LLVM unrolls narrower ones, and then fails to vectorise.
    fills_rows = share >= _VECTOR_WIDTH // 4 and not (has_own_matrices or has_data_matrix)
    fits_cache = lanes == 1 or profile.footprint * _VECTOR_WIDTH <= 8 * _CACHE_BYTES
    if is_simple and fits_cache and (is_small or fills_rows):
        return _across_lanes(profile, lanes, share)
    is_heavy = profile.footprint >= profile.equations * _OPERATION_BYTES // 32
    if is_simple and has_own_matrices and has_data_matrix and is_heavy and not _waits_for_data(profile, False):
        # One lane fills the vectors by itself, and the rewrite keeps the data's transposes out of the loop.
        tiles = _even(share, 16 if profile.footprint <= _CACHE_BYTES else 1)
        return Strategy(1, tiles, elementwise=True, rewrites=_CPU_RULES, library=True)
    width = _power_of_two(min(2 * share - 1, _CACHE_BYTES // profile.footprint, 1024))
    if has_own_matrices or has_minibatches or profile.has_convolution or width < 32:
        strategy = _in_products(profile, share, has_own_matrices or has_minibatches, has_minibatches)
        return replace(strategy, pass_width=4 if has_own_matrices else 32) if has_minibatches else strategy
    if is_simple:
        return Strategy(min(width, _VECTOR_WIDTH // 2), elementwise=True)
    return Strategy(width // 4, rewrites=_CPU_RULES)


def _across_lanes(profile: Profile, lanes: int, share: int) -> Strategy:
    # Few counts of tiles mean few compilations, and a call must stay short.
    tiles = next((count for count, up_to in ((1, 1), (4, 4), (16, 96)) if share <= up_to * _VECTOR_WIDTH), 128)
    tiles = max(min(tiles, _CALL_WORK // 16 // (profile.work * _VECTOR_WIDTH)), 1)
    width, is_one = 1 if lanes == 1 else _VECTOR_WIDTH, profile.equations <= _SMALL_PROGRAM
    return Strategy(width, tiles, elementwise=True, one_kernel=is_one, eager=profile.work > 128)


def _in_products(profile: Profile, share: int, is_network: bool, has_minibatches: bool) -> Strategy:
    """Take enough lanes for each operation to repay its launch; fewer for fits, which end at very different steps."""
    most = _power_of_two(min(_OPERATION_BYTES * profile.equations // profile.footprint, 256 if is_network else 8))
    width = 1 if max(profile.lane_product, profile.data_product) > _LARGE_PRODUCT else _even(share, most)
    if width < 8 and _waits_for_data(profile, has_minibatches):
        width = _even(share, _power_of_two(min(_TILE_BYTES // profile.footprint, 16)))
    would_transpose = profile.largest_draw > 256 or profile.has_convolution  # Dropout's masks, or the patches.
    # On minibatches wider layers gain too, since the sums over their rows then need no tree: see `xla_options`.
    is_narrow = profile.widest_layer <= _NARROW_LAYER or (has_minibatches and width > 1)
    rows_last = is_narrow and profile.widest_layer > 0 and not would_transpose
    rules = _NETWORK_RULES if width == 1 and is_network else _CPU_RULES
    return Strategy(width, rows_last=rows_last, rewrites=rules, library=True)


def _waits_for_data(profile: Profile, has_minibatches: bool) -> bool:
    """Whether one product with large data is nearly all of the step. Lanes that step together read that data once."""
    if profile.lane_product <= jaxprs.SMALL_PRODUCT:
        return not profile.has_convolution and profile.data_product > _LARGE_PRODUCT // 16
    is_lopsided = profile.data_product > max(128 * profile.lane_product, _LARGE_PRODUCT)
    return is_lopsided and not (has_minibatches or profile.has_convolution)


def _for_gpu(profile: Profile, share: int, free_bytes: int, has_minibatches: bool) -> Strategy:
    width = _power_of_two(min(2 * share - 1, free_bytes // (4 * profile.footprint), _GPU_WORK // profile.work))
    size = profile.in_window() if profile.work <= _WINDOW_WORK else None
    if size and size[0] <= _WINDOW_NUMBERS and size[1] <= _WINDOW_WORK:
        block = _even(profile.sync_period or _WINDOW_STEPS, _WINDOW_STEPS)
        return Strategy(width, block=block, window=True, on_gpu=True)
    # Batched convolutions are slow, so those lanes go in turn.
    tiles, width = (_even(share, min(width, 16)), 1) if profile.has_convolution else (1, width)
    # A GPU copies each loop condition to the host and waits, so steps go in blocks.
    block = 1 if profile.has_loop else _even(profile.sync_period or _BLOCK_STEPS, _BLOCK_STEPS)
    unroll = 4 if has_minibatches and profile.equations <= _SMALL_PROGRAM else 1
    return Strategy(width, tiles, rewrites=(indexing.by_comparison,), block=block, unroll=unroll, on_gpu=True)


def _even(lanes: int, most: int) -> int:
    """The width up to `most` that divides `lanes` with the least padding, which costs as much as real lanes do."""
    return math.ceil(lanes / math.ceil(lanes / most))


def _power_of_two(limit: int) -> int:
    """The largest one up to `limit`, so that similar sizes share a compilation."""
    return 1 << max(limit, 1).bit_length() - 1
