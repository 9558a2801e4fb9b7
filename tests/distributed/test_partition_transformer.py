"""The messages of a transformer's training step are those of the scheme that one would write by hand."""

from collections import Counter

import numpy as np
import pytest
from partitioning import check, grid_of, sent, split, traced
from simulator import messages_of

import fjax
import fjax.numpy as jnp
from fjax.compiler.passes import optimize

BLOCKS, BATCH, LENGTH, WIDTH, HEADS, HIDDEN, VOCABULARY = 2, 8, 6, 16, 4, 32, 20
MATRICES = {name: (WIDTH, WIDTH) for name in "qkvo"} | {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
VECTORS = {"norm1": (WIDTH,), "norm2": (WIDTH,), "bias": (HIDDEN,)}
LAYERS = BLOCKS * len(MATRICES) + 2
BY_HEADS = {"q": ",m", "k": ",m", "v": ",m", "o": "m,", "up": ",m", "down": "m,", "bias": "m"}


def norm(x, scale):
    return (x - x.mean(-1, keepdims=True)) * fjax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale


def block(x, weights):
    h = norm(x, weights["norm1"])
    q, k, v = ((h @ weights[name]).reshape(BATCH, LENGTH, HEADS, -1) for name in "qkv")
    x += fjax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["o"]
    h = fjax.nn.gelu(norm(x, weights["norm2"]) @ weights["up"] + weights["bias"])
    return x + (h * fjax.random.bernoulli(fjax.random.key(0), 0.9, h.shape)) @ weights["down"]


def loss(model, tokens, block=block):
    x = model["embed"][tokens[:, :-1]]
    if isinstance(model["blocks"], dict):
        x, _ = fjax.lax.scan(lambda x, weights: (block(x, weights), None), x, model["blocks"])
    else:
        for weights in model["blocks"]:
            x = block(x, weights)
    return -jnp.take_along_axis(fjax.nn.log_softmax(x @ model["head"]), tokens[:, 1:, None], -1).mean()


def step(model, tokens, block=block):
    value, gradient = fjax.value_and_grad(loss)(model, tokens, block)
    return fjax.tree.map(lambda w, g: w - 0.1 * (g + 0.01 * w), model, gradient), value


def run(function, grid, batch, weights, is_scanned=False):
    """The program. `weights` gives a split from a name and a shape. A step must return the splits that it got."""
    rng, shapes, first = np.random.default_rng(0), MATRICES | VECTORS, (BLOCKS,) * is_scanned
    ends = {"embed": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY)}

    def tree(leaf):
        one = lambda: {name: leaf(name, shape, first) for name, shape in shapes.items()}
        blocks = one() if is_scanned else [one() for _ in range(BLOCKS)]
        return {name: leaf(name, shape, ()) for name, shape in ends.items()} | {"blocks": blocks}

    arrays, structure = fjax.tree.flatten(tree(lambda _, shape, first: rng.normal(0, 0.3, first + shape).astype("f")))
    texts = tree(lambda name, shape, first: "," * len(first) + (weights(name, shape) or "," * (len(shape) - 1)))
    splits = [split(text) for text in [*fjax.tree.leaves(texts), batch + ","]]
    arguments = [*arrays, rng.integers(0, VOCABULARY, (BATCH, LENGTH + 1))]
    program = traced(lambda *xs: function(structure.unflatten(xs[:-1]), xs[-1]), arguments)
    own, found = check(program, arguments, grid, splits)
    assert function is loss or found[:-1] == splits[:-1]
    return own


def kinds(program):
    return Counter(text.split()[0] for text in sent(program))


def test_a_split_batch_sends_the_gradients_in_one_bucket():
    own = optimize(run(step, grid_of(d=4), "d", lambda *_: None))
    count = BLOCKS * sum(np.prod(shape) for shape in (MATRICES | VECTORS).values()) + 2 * VOCABULARY * WIDTH
    assert sent(own) == [f"reduce f32[{count + 1}]"]


def test_scanned_blocks_send_nothing_inside_the_loop():
    assert kinds(optimize(run(step, grid_of(d=2), "d", lambda *_: None, is_scanned=True))) == {"reduce": 1}


@pytest.mark.parametrize("text", ["d,", ",d"])
def test_split_weights_are_gathered_and_their_gradients_scattered_once(text):
    own = run(step, grid_of(d=4), "d", lambda _, shape: text if len(shape) == 2 else None)
    assert kinds(optimize(own)) == {"gather": LAYERS, "scatter": LAYERS, "reduce": 1}
    assert all(type.ndim == 2 for message, type in messages_of(own) if message.name == "rank_gather")


def test_a_checkpointed_block_gathers_its_weights_again():
    recomputing = lambda model, tokens: step(model, tokens, fjax.checkpoint(block))
    own = run(recomputing, grid_of(d=2), "d", lambda _, shape: "d," if len(shape) == 2 else None)
    assert kinds(optimize(own)) == {"gather": LAYERS + BLOCKS * len(MATRICES), "scatter": LAYERS, "reduce": 1}


def test_split_heads_and_features_take_two_sums_for_each_block_and_direction():
    activations = f"reduce f32[{BATCH},{LENGTH},{WIDTH}]"
    assert sent(run(loss, grid_of(m=4), "", lambda name, _: BY_HEADS.get(name))) == [activations] * 2 * BLOCKS
    assert sent(run(step, grid_of(m=4), "", lambda name, _: BY_HEADS.get(name))) == [activations] * 4 * BLOCKS


def test_the_three_schemes_combine():
    both = lambda name, shape: {",m": "d,m", "m,": "m,d", "m": "m"}.get(BY_HEADS.get(name))
    own, matrices = run(step, grid_of(d=2, m=2), "d", both), BLOCKS * len(MATRICES)
    assert sent(own).count(f"reduce f32[{BATCH // 2},{LENGTH},{WIDTH}]") == 4 * BLOCKS
    assert {name: n for name, n in kinds(own).items() if name != "reduce"} == {"gather": matrices, "scatter": matrices}
