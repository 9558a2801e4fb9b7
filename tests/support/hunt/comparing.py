"""Runs a program in every way, and shrinks one on which some way differs from the reference back end."""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.ad_checkpoint
import jax.scipy.linalg
import numpy as np
from agreement import TARGETS, on_target, x64
from emulation import LIBRARY_PATHS
from hardware import some_gpu

import fjax
from fjax.backends.cpu.target import named_target, portable_target
from fjax.compiler import passes
from fjax.compiler.primitive import Operation, Primitive
from fjax.compiler.schedule.gpu.target import Path
from hunt import sharding
from hunt.guards import run_guarded
from hunt.programs import OPEN, Step, symbolic


def jitted(program, library=fjax, **options):
    return library.jit(partial(program, library), **options)


def between_guard_pages(program, target):
    """Each buffer ends, or for one seed in three starts, at a page that may not be touched."""
    types = map(symbolic, program.arguments) if program.is_dynamic else program.arguments
    traced, sizes = jitted(program).lower(*types).jaxpr, {"n": OPEN} if program.is_dynamic else {}
    return run_guarded(traced, program.arguments, target, sizes, at_end=program.seed // 7 % 3 != 2)


def _shapes(program):
    return [", ".join(map(str, symbolic(x).shape)) for x in program.arguments] if program.is_dynamic else None


def donating(program):
    """With the symbolic size, if it has one."""
    options = {"dynamic": _shapes(program), "donate_argnums": range(len(program.arguments))}
    with on_target(TARGETS[0]):
        return jitted(program, backend="cpu", **options)(*map(fjax.numpy.array, program.arguments))


def on_gpu(program):
    with some_gpu():
        return list(map(np.array, jitted(program, backend="cuda")(*program.arguments)))


def with_every_path(program):
    """Libraries take work from our own kernels, so half of the seeds go without them."""
    paths = frozenset(Path) - (frozenset() if program.seed // 4 % 2 else LIBRARY_PATHS)
    paths -= {Path.COOPERATIVE_LOOPS} if program.seed // 8 % 2 else set()  # It takes loops from conditional nodes.
    with some_gpu(reverse=program.seed % 3 == 1, is_forced=True, paths=paths) as machine:
        results = list(map(np.array, jitted(program, backend="cuda", dynamic=_shapes(program))(*program.arguments)))
    assert not machine.refusals, machine.refusals  # The right values would hide a graph that was never launched.
    return results


def _target(name):
    """A processor that lacks the target's instructions runs the same schedule and vectors, which LLVM cuts to fit."""
    return named_target(name) if name in TARGETS else replace(named_target(TARGETS[0]), core=portable_target(name).core)


WAYS = {name: partial(between_guard_pages, target=_target(name)) for name in ("avx512", "avx2")} | {
    "donating": donating,
    "eager": lambda program: program(fjax, *map(fjax.numpy.array, program.arguments)),
    "jax": lambda program: jitted(program, jax)(*program.arguments),
    "cuda": on_gpu,
    "forced": with_every_path,
}


@contextmanager
def _settings(program):
    with x64(program.x64), fjax.default_device("cpu"):
        yield


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


def share_of(seed):
    """One way on the CPU, and in turns each of the dearer ones. The periods are prime to those of `generate`."""
    compiled = ["avx512", "avx2", "avx512", "avx2", "donating"][seed % 5]
    periods = {"eager": 19, "jax": 29, "cuda": 37, "forced": 23}
    return [compiled, *(way for way, period in periods.items() if seed % period == 0)]


def difference(program, way):
    """What is wrong with one way's results, or None."""
    with _settings(program), np.errstate(all="ignore"):
        expected = jitted(program, backend="reference")(*program.arguments)
        try:
            results = (WAYS | sharding.WAYS)[way](program)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        for number, (got, wanted) in enumerate(zip(map(np.asarray, results), map(np.asarray, expected), strict=True)):
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return f"Result {number} is {got.dtype}{list(got.shape)}, and not {wanted.dtype}{list(wanted.shape)}."
            if len(places := np.argwhere(~_same(got, wanted))):
                at = tuple(places[0].tolist())
                return (
                    f"Result {number} differs in {len(places)} places. At {at} it is {got[at]}, and not {wanted[at]}."
                )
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


def difference_in_child(program, way):
    """For a program that may end its process."""
    if not (child := os.fork()):
        os._exit(difference(program, way) is not None)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"The status is {status}." if status else None


def report(program, way, difference=difference):
    """None if the way agrees. Otherwise the smallest program found that it does not agree on."""
    if difference(program, way) is None:
        return None
    small = shrunk(program, lambda each: difference(each, way) is not None)
    with _settings(small):
        text = jitted(small).lower(*small.arguments).as_text()
    names = [step.name for step in small.steps if step.function]
    return f"Seed {program.seed} differs on {way}, shrunk to {names}:\n{text}\n{difference(small, way)}"


@contextmanager
def noting_primitives():
    """Gives a set that collects the names of those that are traced, and of those that the optimiser leaves."""
    names, verify = set(), passes.verify
    noting = lambda apply: lambda primitive, *operands: names.add(primitive.name) or apply(primitive, *operands)

    def note(program):
        for equation in program.equations:
            names.add(equation.primitive.name)
            for _, inner in equation.primitive.programs():
                note(inner)
        return program

    with (
        mock.patch.object(Primitive, "bind", noting(Primitive.bind)),
        mock.patch.object(Operation, "__call__", noting(Operation.__call__)),
        mock.patch.object(passes, "verify", lambda program, after: verify(note(program), after=after)),
    ):
        yield names
