"""Runs a program in every way, and shrinks one on which some way differs from the reference back end."""

import ctypes
import re
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import jax
import jax.ad_checkpoint
import jax.scipy.linalg
import numpy as np
from agreement import TARGETS, on_target, x64
from bounds import checking_bounds
from emulation import emulated_gpus
from libraries import guarded

import fjax
from fjax.backends.cpu import compilation, executable, runtime
from fjax.backends.cpu.target import named_target
from fjax.compiler import dims
from fjax.compiler.passes import optimize
from hunt.programs import Step, symbolic

_MAIN = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def jitted(program, library=fjax, **options):
    return library.jit(partial(program, library), **options)


def between_guard_pages(program, target):
    """Calls the machine code itself. Each buffer ends, or by the seed starts, at a page that may not be touched."""
    traced = jitted(program).lower(*program.arguments).jaxpr
    donated = (False,) * len(traced.jaxpr.inputs)
    with checking_bounds():
        image = compilation.Compilation(optimize(traced.jaxpr), donated, named_target(target)).image()
    linked, threads, place = executable.Linked(image, traced.jaxpr, donated), runtime.thread_count(), program.seed % 2
    rubbish = lambda count: guarded(np.full(count, 0xA5, np.uint8), place)
    inputs = [guarded(np.asarray(x), place) for x in (*traced.consts, *program.arguments, *image.constants)]
    outputs = [rubbish(x.size * x.dtype.itemsize).view(x.dtype).reshape(x.shape) for x in traced.jaxpr.output_types]
    arena = rubbish(dims.evaluate(image.arena_bytes + threads * image.scratch_bytes, {}))
    table = np.array([x.ctypes.data for x in (*inputs, *outputs)], np.uintp)
    assert _MAIN(linked.library.address(executable.ENTRY))(table.ctypes.data, arena.ctypes.data, None, threads) == 0
    return outputs


def donating(program):
    """With the symbolic size, if it has one."""
    shapes = [", ".join(map(str, symbolic(x).shape)) for x in program.arguments]
    options = {"dynamic": shapes if program.is_dynamic else None, "donate_argnums": range(len(shapes))}
    with on_target(TARGETS[0]):
        return jitted(program, backend="cpu", **options)(*map(fjax.numpy.array, program.arguments))


def on_emulated_gpu(program):
    with emulated_gpus():
        return list(map(np.array, jitted(program, backend="cuda")(*program.arguments)))


WAYS = {target: partial(between_guard_pages, target=target) for target in TARGETS} | {
    "donating": donating,
    "eager": lambda program: program(fjax, *map(fjax.numpy.array, program.arguments)),
    "jax": lambda program: jitted(program, jax)(*program.arguments),
    "cuda": on_emulated_gpu,
}


@contextmanager
def _settings(program):
    with x64(program.x64), fjax.default_device("cpu"):
        yield


def difference(program, way):
    """What is wrong with one way's results, or None."""
    with _settings(program):
        expected = jitted(program, backend="reference")(*program.arguments)
        try:
            results = WAYS[way](program)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        for number, (got, wanted) in enumerate(zip(map(np.asarray, results), map(np.asarray, expected), strict=True)):
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype) or (got != wanted).any():
                return f"result {number} is\n{got!r}\nand not\n{wanted!r}"
    return None


def _smaller(program):
    """With one result only, with an earlier value as the result, or with a step's value as an argument."""
    if len(program.results) > 1:
        yield from (replace(program, results=(result,)).pruned() for result in program.results)
        yield from (
            replace(program, results=program.results[:n] + program.results[n + 1 :]).pruned()
            for n in range(len(program.results))
        )
    computed = [i for i, step in enumerate(program.steps) if step.function and i not in program.results]
    yield from (replace(program, results=(i,)).pruned() for i in computed)
    with _settings(program):
        values = fjax.jit(partial(program.values, fjax), backend="reference")(*program.arguments)
    for i in reversed(computed):
        steps = (*program.steps[:i], Step("argument", None, value=np.array(values[i])), *program.steps[i + 1 :])
        yield replace(program, steps=steps).pruned()


def shrunk(program, is_wrong):
    while smaller := next(filter(is_wrong, _smaller(program)), None):
        program = smaller
    return program


def report(program, way):
    """None if the way agrees. Otherwise the smallest program found that it does not agree on."""
    if difference(program, way) is None:
        return None
    small = shrunk(program, lambda each: difference(each, way) is not None)
    with _settings(small):
        text = jitted(small).lower(*small.arguments).as_text()
    names = [step.name for step in small.steps if step.function]
    return f"Seed {program.seed} differs on {way}, shrunk to {names}:\n{text}\n{difference(small, way)}"


def primitives_in(program):
    """As it was traced, and as it is compiled."""
    with _settings(program):
        lowered = jitted(program).lower(
            *(map(symbolic, program.arguments) if program.is_dynamic else program.arguments)
        )
        return set(re.findall(r"= (\w+)[(\[]", lowered.as_text() + lowered.as_text("optimized")))
