"""The optimiser: passes from program to program, which run after all differentiation and batching."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from fjax.compiler.ir import Program, verify
from fjax.compiler.passes.crowding import widen_crowded_sums
from fjax.compiler.passes.early_updates import update_early
from fjax.compiler.passes.hints import choose_hints
from fjax.compiler.passes.invariants import hoist_invariants
from fjax.compiler.passes.messages import join_messages
from fjax.compiler.passes.multiply_add import fuse_multiply_add
from fjax.compiler.passes.simplify import Kept, simplify
from fjax.compiler.passes.split_complex import split_complex
from fjax.compiler.primitives.indexing import Scatter
from fjax.compiler.timing import timed
from fjax.compiler.transforms.prune import drop_dead_code

if TYPE_CHECKING:
    from fjax.compiler.passes.attention.fusing import Policy

Pass = Callable[[Program], Program]


def standard_passes(
    kept: Kept = (Scatter,),
    packs: bool = True,
    narrow: bool = False,
    attention: "Policy | None" = None,
    own: Sequence[Pass] = (),
) -> tuple[Pass, ...]:
    """`kept` primitives are not expanded, and with `narrow`, nor are the operands of contractions widened.

    If it `packs`, weights that a loop multiplies by are laid out in panels beforehand. A `Scatter` that is kept
    gets a branch for sums with many colliding indices, which a GPU may have to wait for. `attention` says which
    attentions the back end wants as primitives. Its `own` passes see a simplified program.
    """
    before_loops: list[Pass] = []
    fusing: list[Pass] = []
    if attention:
        from fjax.compiler.passes.attention import fuse_attention, unstack_scores  # The CPU does not wait for these.
        from fjax.compiler.primitives.attention import OverScores

        kept = (*kept, OverScores)
        before_loops.append(functools.partial(unstack_scores, policy=attention, kept=kept, narrow=narrow))
        fusing.append(functools.partial(fuse_attention, policy=attention, kept=kept, narrow=narrow))
    return (
        drop_dead_code,  # First, while whole calls and stacked results of scans can still be dropped at once.
        *before_loops,
        functools.partial(simplify, kept=kept, narrow=narrow),  # Inlining, decomposition, constant folding and CSE.
        choose_hints,
        *fusing,  # After that, which goes by the size of the scores.
        *own,
        join_messages,
        update_early,
        functools.partial(hoist_invariants, packs=packs),
        drop_dead_code,  # A dead reader would force a value into memory.
        functools.partial(split_complex, kept=kept),  # Simplifies again, if there is any complex value.
        widen_crowded_sums,
        fuse_multiply_add,  # After those, because it counts readers.
        drop_dead_code,
    )


def optimize(program: Program, passes: Sequence[Pass] = standard_passes()) -> Program:
    """Verifying takes as long as a pass, so it is done once, and after each pass only to find which one is at fault."""
    try:
        with timed("optimise"):
            optimized = functools.reduce(lambda current, run_pass: run_pass(current), passes, program)
            verify(optimized, after="optimising")
    except AssertionError:
        for run_pass in passes:
            verify(program := run_pass(program), after=getattr(run_pass, "func", run_pass).__name__)
        raise
    return optimized
