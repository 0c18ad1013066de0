"""Sweep the rate for LoRA and for full fine-tuning of a pretrained MiniLM, with validation and a checkpoint.

The task is to tell whether a sentence is about an animal, and the validation set has only nouns that training never
saw. It needs the `pretrained` extra, and downloads 90 MB. Run again, it carries on from its checkpoints.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import gdjax

MODEL, LAYERS, HEADS, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 6, 12, 384
RANK, LENGTH, BATCH, STEPS = 4, 12, 16, 30
RATES = {"lora": [3e-4, 1e-3, 3e-3, 1e-2], "full": [1e-5, 3e-5, 1e-4, 1e-3]}

ANIMALS = "dog horse sparrow salmon tiger goat frog beetle whale rabbit owl snake wolf camel otter duck"
THINGS = "chair hammer bicycle lamp kettle piano ladder bottle truck pillow clock fence boat mirror spoon tent"
PHRASES = "I saw a {} today.", "The {} was near the house.", "Nobody noticed the small {}.", "She drew an old {}."


def sentences(nouns):
    """Tokens and labels for that slice of each list of nouns."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    rows = [
        (tokenizer.encode(phrase.format(noun)).ids[:LENGTH], label)
        for label, words in enumerate((THINGS, ANIMALS))
        for noun, phrase in itertools.product(words.split()[nouns], PHRASES)
    ]
    return np.array([tokens for tokens, _ in rows]), np.array([label for _, label in rows], np.float32)


def pretrained(has_adapters):
    """The encoder's weights, a new head, and perhaps adapters of low rank for the queries and values."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    encoder = {name: array for name, array in weights.items() if array.dtype.kind == "f" and "pooler" not in name}
    adapted = [name.removesuffix(".weight") for name in encoder if name.endswith(("query.weight", "value.weight"))]
    random = np.random.default_rng(0)
    adapters = {
        name: (random.normal(0, WIDTH**-0.5, (WIDTH, RANK)).astype(np.float32), np.zeros((RANK, WIDTH), np.float32))
        for name in sorted(adapted)
        if has_adapters
    }
    return {"encoder": encoder, "adapters": adapters, "head": np.zeros(WIDTH, np.float32)}


def logits(params, tokens):
    weights, is_word = params["encoder"], tokens > 0

    def dense(name, x):
        y = x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
        if name in params["adapters"]:
            down, up = params["adapters"][name]
            y += x @ down @ up
        return y

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-12) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += (
        weights["embeddings.position_embeddings.weight"][:LENGTH]
        + weights["embeddings.token_type_embeddings.weight"][0]
    )
    x = norm("embeddings.LayerNorm", x)
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        projections = (dense(f"{layer}.attention.self.{name}", x) for name in ("query", "key", "value"))
        heads = (part.reshape(*tokens.shape, HEADS, -1) for part in projections)
        mixed = jax.nn.dot_product_attention(*heads, mask=is_word[:, None, None]).reshape(x.shape)
        x = norm(f"{layer}.attention.output.LayerNorm", x + dense(f"{layer}.attention.output.dense", mixed))
        hidden = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output.LayerNorm", x + dense(f"{layer}.output.dense", hidden))
    return jnp.mean(x, axis=1, where=is_word[..., None]) @ params["head"]


def loss(params, batch):
    tokens, labels = batch
    return optax.sigmoid_binary_cross_entropy(logits(params, tokens), labels).mean()


def metrics(params, batch):
    tokens, labels = batch
    found = logits(params, tokens)
    return {
        "val": optax.sigmoid_binary_cross_entropy(found, labels).mean(),
        "accuracy": jnp.mean((found > 0) == labels),
    }


def lora_adam(learning_rate):
    """gdjax sees that the encoder is frozen, so it holds one copy for all runs, and takes no gradient of it."""
    frozen = {"encoder": True, "adapters": False, "head": False}
    return optax.selective_transform(optax.adam(learning_rate), freeze_mask=frozen)


def sweep(method, **options):
    training, held_out = sentences(slice(10)), sentences(slice(10, None))
    validation = gdjax.minibatches(held_out, BATCH, jax.random.key(1))
    return gdjax.sweep(
        loss,
        pretrained(has_adapters=method == "lora"),
        args=gdjax.minibatches(training, BATCH, jax.random.key(0)),
        optimizer=lora_adam if method == "lora" else optax.adam,
        learning_rate=RATES[method],
        max_steps=STEPS,
        record=gdjax.Record(every=STEPS // 2, metrics=metrics, args=validation, whole_data=False),
        monitor="val",
        keep_params=1,
        **options,
    )


if __name__ == "__main__":
    results = {method: sweep(method, checkpoint=f"minilm-{method}.npz") for method in RATES}
    for method, runs in results.items():
        print(f"{method}: {runs}\n  accuracy on new nouns: {runs.best().metrics['accuracy']:.2f}")
