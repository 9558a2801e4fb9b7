"""Race `examples/gpt2.py` against Transformers on PyTorch at greedy generation, and check that their tokens agree.

Each runs in its own process, because thread pools disturb each other, and they take turns, round after round. A time
is the best round's, after a warm-up. The exit status is 1 if any token differs. It needs fjax[gpt2], `transformers`
and `torch`, and runs on the CPU.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter
from timeit import repeat
from types import SimpleNamespace
from typing import Any, NamedTuple

os.environ |= {"FJAX_PLATFORM": "cpu", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

PROSE = topics["execmodel"]  # English that comes with Python, and is longer than GPT-2's context.


class Run(NamedTuple):
    tokens: list[int]
    prompt: float  # Seconds until the first new token.
    total: float

    @property
    def token(self) -> float:
        """Seconds for each later one."""
        return (self.total - self.prompt) / max(len(self.tokens) - 1, 1)


def timed(generate: Callable[[list[int], Callable[[int], None]], None], prompts: Sequence[list[int]]) -> list[Run]:
    """`generate` hands each new token to its second argument."""

    def run(prompt: list[int]) -> Run:
        events, began = list[tuple[int, float]](), perf_counter()
        generate(prompt, lambda token: events.append((token, perf_counter() - began)))
        if not events:
            raise ValueError(f"the model ends its text right after the prompt of {len(prompt)} tokens.")
        return Run([token for token, _ in events], events[0][1], events[-1][1])

    run(prompts[0])
    return list(map(run, prompts))


def run_fjax(folder: Path, prompts: Sequence[list[int]], count: int) -> list[Run]:
    gpt2 = importlib.import_module("gpt2")
    config, weights, _ = gpt2.load(folder)

    def generate(prompt: list[int], take: Callable[[int], None]) -> None:
        for token in gpt2.generate(config, weights, prompt, count):
            take(token)

    return timed(generate, prompts)


def run_transformers(folder: Path, prompts: Sequence[list[int]], count: int) -> list[Run]:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32).eval()

    def generate(prompt: list[int], take: Callable[[int], None]) -> None:
        def put(tokens: Any) -> None:
            if tokens.ndim == 1 and int(tokens) != model.config.eos_token_id:  # The prompt comes too, as a matrix.
                take(int(tokens))

        with torch.inference_mode():
            streamer = SimpleNamespace(put=put, end=lambda: None)
            model.generate(
                torch.tensor([prompt]), max_new_tokens=count, do_sample=False, use_cache=True, streamer=streamer
            )

    return timed(generate, prompts)


def read_weights(folder: Path) -> tuple[int, float]:
    """The bytes that each token needs, and the seconds in which all threads can do no more than add them up."""
    _, weights, _ = importlib.import_module("gpt2").load(folder)
    del weights["wpe.weight"]
    add_up = importlib.import_module("fjax").jit(lambda weights: [x.sum() for x in weights.values()])
    return sum(x.nbytes for x in weights.values()), min(repeat(lambda: add_up(weights), number=1, repeat=20))


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main(options: argparse.Namespace) -> None:
    if missing := [name for name in ("transformers", "torch") if not find_spec(name)]:
        raise ValueError(f"this needs `pip install {' '.join(missing)}`. Take a CPU build of PyTorch.")
    if min(options.rounds, options.tokens - 1, *options.lengths) < 1:
        raise ValueError("--rounds and --lengths must be 1 or more, and --tokens 2 or more.")
    gpt2 = importlib.import_module("gpt2")
    folder = gpt2.find(options.model or gpt2.DEFAULT_MODEL)
    text = gpt2.load(folder)[2].encode(" ".join(PROSE.split())).ids
    prompts = [text[:length] for length in options.lengths]
    rounds, readings = [], []
    for _ in range(options.rounds):
        rounds.append([alone(run, folder, prompts, options.tokens) for run in (run_fjax, run_transformers)])
        readings.append(alone(read_weights, folder))
    size, reading = min(readings)

    print("| Prompt | New tokens | Prompt, ms | Transformers | × | Token, ms | Transformers | × | × in all | Same |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|--:|---|")
    all_same = True
    for number, prompt in enumerate(prompts):
        ours, theirs = ([turns[side][number] for turns in rounds] for side in (0, 1))
        cells = [str(len(prompt)), str(len(ours[0].tokens))]
        for part in ("prompt", "token", "total"):
            own, other = (1000 * min(getattr(run, part) for run in runs) for runs in (ours, theirs))
            cells += [] if part == "total" else [f"{own:.1f}", f"{other:.1f}"]
            cells.append(f"{other / own:.2f}" if own else "–")
        is_same = all(run.tokens == ours[0].tokens for run in ours + theirs)
        all_same &= is_same
        print("|", " | ".join([*cells, "yes" if is_same else "NO"]), "|")
    print(f"\nReading the weights once, {size / 1e6:.0f} MB, takes {1000 * reading:.1f} ms.")
    sys.exit(0 if all_same else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name on the hub, or a folder (default: the example's)")
    parser.add_argument("--lengths", type=int, nargs="+", default=[5, 23, 100, 700], help="of the prompts, in tokens")
    parser.add_argument("--tokens", type=int, default=40, help="to generate after each prompt")
    parser.add_argument("--rounds", type=int, default=2)
    try:
        main(parser.parse_args())
    except ValueError as error:
        sys.exit(f"error: {error}")
