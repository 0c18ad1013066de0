"""A tiny character transformer, fed from a generator, at three peak rates."""

import flax.linen as nn
import jax
import numpy as np
import optax

import gdjax

TEXT = "".join(f"{a} times {b} is {a * b}. " for a in range(1, 10) for b in range(1, 10))
LETTERS, TOKENS = np.unique(list(TEXT), return_inverse=True)
LENGTH, WIDTH, STEPS = 16, 32, 300


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(len(LETTERS), WIDTH)(tokens) + self.param("places", nn.initializers.normal(0.1), (LENGTH, WIDTH))
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(len(LETTERS))(x)


def batches(seed=0):
    random = np.random.default_rng(seed)
    while True:
        yield TOKENS[random.integers(len(TOKENS) - LENGTH, size=(16, 1)) + np.arange(LENGTH + 1)]


def loss(params, batch):
    logits = Transformer().apply(params, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


start = jax.jit(Transformer().init)(jax.random.key(0), TOKENS[None, :LENGTH])
if __name__ == "__main__":
    runs = gdjax.sweep(
        loss,
        start,
        args=gdjax.stream(batches()),
        optimizer=optax.adam,
        learning_rate=[3e-4, 3e-3, 3e-2],
        schedule=optax.warmup_cosine_decay_schedule(0, 1, 30, STEPS),
        stop=None,
        max_steps=STEPS,
    )
    print(runs)
