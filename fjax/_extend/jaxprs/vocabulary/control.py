"""Calls, loops, branches, custom derivatives and callbacks."""

from typing import Any

from fjax._api.shapes import aval_of
from fjax._extend.jaxprs.calls import HeldRule, LinearSolveParts
from fjax._extend.jaxprs.core import Atom, ClosedJaxpr, Jaxpr, Literal
from fjax._extend.jaxprs.translation import Emitter, shows
from fjax._extend.jaxprs.vocabulary.movement import number
from fjax._extend.wrapped import DebugInfo
from fjax.compiler.ir import Program
from fjax.compiler.lists import chosen
from fjax.compiler.partition.shard_map import ShardMap
from fjax.compiler.primitives.callbacks import Callback, EffectfulCallback
from fjax.compiler.primitives.calls import Call, Cond
from fjax.compiler.primitives.checkpoint import Barrier, Checkpoint, Label
from fjax.compiler.primitives.custom import CustomJvp, OpaqueLinear
from fjax.compiler.primitives.linear_solve import ImplicitSolve
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.transforms.prune import prune

shows(Barrier)(lambda emit, p, *operands: emit("optimization_barrier", *operands))
shows(Label)(lambda emit, p, x: emit("name", x, name=p.label))


@shows(Cond)
def _cond(emit: Emitter, p: Cond, index: Atom, *operands: Atom) -> None:
    """An interpreter may take `branches[index]`, since in JAX the index is always in range."""
    low, high = 0, len(p.branches) - 1
    if not (low <= index.val <= high if isinstance(index, Literal) else index in emit.flags and high):
        index = emit.step("clamp", number(low, index.aval.dtype), index, number(high, index.aval.dtype))
    emit("cond", index, *operands, branches=tuple(map(ClosedJaxpr.of, p.branches)))


@shows(Call)
def _call(emit: Emitter, p: Call, *operands: Atom) -> None:
    inputs, outputs = (None,) * len(operands), (None,) * len(emit.results)
    emit(
        "jit",
        *operands,
        jaxpr=ClosedJaxpr.of(p.body, (), DebugInfo("jit", p.title)),
        name=p.title,
        in_shardings=inputs,
        out_shardings=outputs,
        in_layouts=inputs,
        out_layouts=outputs,
        donated_invars=(False,) * len(operands),
        ctx_mesh=None,
        keep_unused=False,
        inline=False,
        compiler_options_kvs=(),
    )


shows(ShardMap)(lambda emit, p, *operands: _call(emit, Call(p.program, title=p.name), *operands))


@shows(Checkpoint)
def _checkpoint(emit: Emitter, p: Checkpoint, *operands: Atom) -> None:
    policy = getattr(p.policy, "original", p.policy)
    emit(
        "remat2",
        *operands,
        jaxpr=Jaxpr.of(p.program),
        prevent_cse=p.guarded,
        differentiated=p.recomputes,
        policy=policy,
    )


@shows(Scan)
def _scan(emit: Emitter, p: Scan, *operands: Atom) -> None:
    counts: dict[str, Any] = {"num_consts": p.constant_count, "num_carry": p.carry_count}
    emit("scan", *operands, jaxpr=ClosedJaxpr.of(p.body), length=p.length, reverse=p.reverse, unroll=1, **counts)


def _with_own_constants(program: Program, constants: tuple[Atom, ...]) -> tuple[ClosedJaxpr, list[Atom]]:
    """The compiler passes every constant to each of a primitive's programs, and JAX only those that it reads."""
    kept = (False,) * len(constants) + (True,) * (len(program.inputs) - len(constants))
    program, used = prune(program, (True,) * len(program.outputs), kept)
    return ClosedJaxpr.of(program), chosen(constants, used[: len(constants)])


@shows(While)
def _while(emit: Emitter, p: While, *operands: Atom) -> None:
    constants, carry = operands[: p.constant_count], operands[p.constant_count :]
    (test, tested), (body, read) = (_with_own_constants(each, constants) for each in (p.condition, p.body))
    counts: dict[str, Any] = {"cond_nconsts": len(tested), "body_nconsts": len(read)}
    emit("while", *tested, *read, *carry, cond_jaxpr=test, body_jaxpr=body, **counts)


@shows(ImplicitSolve)
def _linear_solve(emit: Emitter, p: ImplicitSolve, *operands: Atom) -> None:
    count = len(operands) - len(p.product.outputs)
    solve_transposed, vecmat = p.transposed or (None, None)
    programs = (p.product, vecmat, p.program, solve_transposed)
    jaxprs, groups = zip(*(_with_own_constants(x, operands[:count]) if x else (None, []) for x in programs))
    constants, lengths = [atom for group in groups for atom in group], LinearSolveParts(*map(len, groups))
    emit("custom_linear_solve", *constants, *operands[count:], const_lengths=lengths, jaxprs=LinearSolveParts(*jaxprs))


@shows(CustomJvp)
def _custom(emit: Emitter, p: CustomJvp, *operands: Atom) -> None:
    if p.kind == "primitive":
        emit(p.title, *operands)
        return
    held_as = "jvp_jaxpr_fun" if p.kind == "custom_jvp" else "fwd_jaxpr_thunk"
    rule: dict[str, Any] = {held_as: HeldRule(p.rule, p.program.input_types)}
    jaxpr = ClosedJaxpr.of(p.program, (), DebugInfo(p.kind, p.title))
    emit(f"{p.kind}_call", *operands, call_jaxpr=jaxpr, num_consts=0, symbolic_zeros=False, **rule)


@shows(OpaqueLinear)
def _custom_linear(emit: Emitter, p: OpaqueLinear, *operands: Atom) -> None:
    emit("custom_lin", *operands, num_res=p.residual_count, bwd=p.backward, out_avals=tuple(map(aval_of, p.types)))


@shows(Callback, EffectfulCallback)
def _callback(emit: Emitter, p: Callback, *operands: Atom) -> None:
    name = "pure_callback" if not p.has_effects else "io_callback" if p.types else "debug_callback"
    emit(name, *operands, callback=p.function, result_avals=tuple(map(aval_of, p.types)), vmap_method=p.vmap_method)
