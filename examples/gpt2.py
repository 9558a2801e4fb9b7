"""Continues a text with GPT-2, from the Hugging Face hub or a folder. It needs fjax[gpt2]."""

import argparse
import json
import math
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import fjax
import fjax.numpy as jnp

try:
    import huggingface_hub
    import safetensors.numpy
    import tokenizers
except ImportError as error:
    sys.exit(f'error: {error.name} is missing. Install fjax[gpt2]: `pip install ".[gpt2]"`, in the clone.')

DEFAULT_MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# What `forward` takes for granted. A configuration that leaves one out means the same.
STANDARD = {"model_type": "gpt2", "activation_function": "gelu_new"}
STANDARD |= {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}


class Config(NamedTuple):
    n_layer: int
    n_head: int
    n_embd: int
    n_positions: int
    layer_norm_epsilon: float
    eos_token_id: int


def forward(config, weights, cache, tokens, start):
    """Reads `tokens`, which stand at `start` in the text. Returns the scores of the next token, and the new cache."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalize(name, x):
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + config.layer_norm_epsilon)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    positions, updated = start + jnp.arange(tokens.shape[0]), []
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for layer, (keys, values) in enumerate(cache):
        projected = dense(f"h.{layer}.attn.c_attn", normalize(f"h.{layer}.ln_1", x))
        query, key, value = projected.reshape(x.shape[0], 3, config.n_head, -1).transpose(1, 2, 0, 3)
        keys, values = keys.at[:, positions].set(key), values.at[:, positions].set(value)
        updated.append((keys, values))
        if layer == len(cache) - 1:  # From here on, only the last position matters.
            x, query, positions = x[-1:], query[:, -1:], positions[-1:]

        is_visible = jnp.arange(keys.shape[1]) <= positions[:, None]
        scores = jnp.where(is_visible, query @ keys.mT / math.sqrt(key.shape[-1]), -jnp.inf)
        attended = (fjax.nn.softmax(scores) @ values).transpose(1, 0, 2).reshape(x.shape)
        x += dense(f"h.{layer}.attn.c_proj", attended)

        hidden = dense(f"h.{layer}.mlp.c_fc", normalize(f"h.{layer}.ln_2", x))
        x += dense(f"h.{layer}.mlp.c_proj", fjax.nn.gelu(hidden))
    return weights.get("lm_head.weight", weights["wte.weight"]) @ normalize("ln_f", x[-1]), updated


# Each of these compiles once, whatever the lengths. The cache is donated, so it is updated in place.
compiled = partial(fjax.jit, forward, static_argnames="config", donate_argnames="cache")
read_prompt = compiled(dynamic={"cache": "_, length, _", "tokens": "prompt"})
read_token = compiled(dynamic={"cache": "_, length, _"})


def generate(config, weights, prompt, count, temperature=0.0, seed=0):
    """Yields up to `count` tokens that follow the tokens of the prompt, and stops early at the end of the text."""
    if not prompt:
        raise ValueError("the prompt is empty. Give at least one word.")
    if len(prompt) + count > config.n_positions:
        raise ValueError(
            f"the prompt's {len(prompt)} tokens and {count} new ones are more than the model's {config.n_positions}. "
            "Shorten the prompt, or lower --tokens."
        )
    # The cache is only as long as this text can become, and so is each step's attention.
    shape = (config.n_head, len(prompt) + count, config.n_embd // config.n_head)
    cache = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.n_layer)]
    read, unread, start = read_prompt, prompt, 0
    for _ in range(count):
        scores, cache = read(config, weights, cache, jnp.array(unread), start)
        if temperature:  # With this noise, the largest score is a draw from softmax(scores / temperature).
            scores += temperature * fjax.random.gumbel(fjax.random.fold_in(fjax.random.key(seed), start), scores.shape)
        token = int(scores.argmax())
        if token == config.eos_token_id:
            return
        yield token
        read, unread, start = read_token, [token], start + len(unread)


def find(model):
    """The folder of a model, which is downloaded unless it names one."""
    if Path(model).is_dir():
        return Path(model)
    try:
        paths = [huggingface_hub.hf_hub_download(model, name) for name in FILES]
    except Exception as error:  # The hub's client has many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{model} is no folder, and could not be had from the Hugging Face hub: {reason}") from error
    return Path(paths[0]).parent


def load(model):
    """The configuration, the weights and the tokenizer of a model."""
    folder = find(model)
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(f"{model} has no {', '.join(missing)}. Name a GPT-2 model such as {DEFAULT_MODEL}.")
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The tokenizer raises no narrower kind.
        raise ValueError(f"a file in {folder} is damaged: {error}") from error
    names = [name for name in tensors if not name.endswith(".attn.bias")]  # That is a stored causal mask.
    weights = {name.removeprefix("transformer."): jnp.asarray(tensors.pop(name), jnp.float32) for name in names}
    config = Config(*map(settings.get, Config._fields))
    layers = sum(name.endswith(".attn.c_attn.weight") for name in weights)
    if None in config or config.n_layer != layers or any(settings.get(name, x) != x for name, x in STANDARD.items()):
        raise ValueError(f"{model} is not a standard GPT-2. Name one such as {DEFAULT_MODEL}.")
    return config, weights, tokenizer


def main(options):
    if options.tokens < 1 or not 0 <= options.temperature < math.inf:
        raise ValueError("--tokens must be 1 or more, and --temperature a number that is 0 or more.")
    if any("\ud800" <= letter <= "\udfff" for letter in options.prompt):
        raise ValueError("the prompt is not valid text in this terminal's encoding.")
    config, weights, tokenizer = load(options.model)
    prompt, printed = tokenizer.encode(options.prompt).ids, 0
    tokens, decode = list(prompt), partial(tokenizer.decode, skip_special_tokens=False)
    sys.stdout.reconfigure(errors="backslashreplace")
    for token in generate(config, weights, prompt, options.tokens, options.temperature, options.seed):
        tokens.append(token)
        text = decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may take several tokens.
        print(text[printed:], end="", flush=True)
        printed = len(text)
    print(decode(tokens)[printed:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to add (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0, help="of the draws, at a temperature above 0")
    try:
        main(parser.parse_args())
    except ValueError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
