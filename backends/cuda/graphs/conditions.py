"""Makes loops and branches conditional nodes. Kernels that are there anyway get a line that sets each condition."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from fjax.backends.cuda.launches import (
    ALIGNMENT,
    Argument,
    Branch,
    Command,
    HostCall,
    HostLoop,
    Launch,
    NodeWord,
    Pointer,
    all_commands,
    arguments_of,
    blocks_of,
    fits_graph,
    with_blocks,
)
from fjax.backends.cuda.unit import Unit, memory_type
from fjax.compiler import dtypes
from fjax.compiler.schedule.gpu.spreading import WARP
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.schedule.loops import Kernel

# A turn of a while node costs several times the step from one kernel to the next, so a short body is unrolled.
_MOST_UNROLLED, _MOST_NODES_UNROLLED = 8, 32
_MOST_TURNS_UNPOLLED = 64


class _Where(Enum):
    START = auto()  # The kernel does not write what the line reads, so its first thread runs that at once.
    END = auto()  # Its only block writes that.
    STORE = auto()  # One thread of some block does, in one line.


class _Setter(NamedTuple):
    """A call of a function in `conditions.cuh`. Its text names the arguments in braces, and `value` by that word."""

    text: str
    arguments: dict[str, Argument]
    value: Pointer | None = None


_Site = tuple[Launch, _Where]


def with_conditional_nodes(
    commands: Sequence[Command], unit: Unit, arena_bytes: int, target: GpuTarget, is_straight: Callable[[Kernel], bool]
) -> tuple[list[Command], int]:
    """Also gives the arena's new size. A kernel `is_straight` if it is no routine, and holds no loop or branch."""
    if not target.allows(Path.GRAPHS):
        return list(commands), arena_bytes
    placer = _Placer(unit, arena_bytes, target, is_straight)
    placed = placer.block(commands)
    result = placer.rewritten(placed)
    unit.drop(_kernels(placed) - _kernels(result))
    return result, placer.arena_bytes


def _kernels(commands: Sequence[Command]) -> set[str]:
    return {command.kernel for command in all_commands(commands) if isinstance(command, Launch)}


def _size(commands: Sequence[Command]) -> int:
    """How many nodes a graph has for them, at most."""
    copies = lambda command: 2 * command.unroll if isinstance(command, HostLoop) else 1
    return sum(1 + copies(command) * sum(map(_size, blocks_of(command))) for command in commands)


def _overlaps(x: Argument, pointer: Pointer) -> bool:
    if not isinstance(x, Pointer) or x.argument != pointer.argument:
        return False
    return x.offset < pointer.offset + pointer.bytes and pointer.offset < x.offset + x.bytes


def _weight(launch: Launch) -> tuple[bool, float]:
    """A call constrains a kernel's registers, so the lightest kernel makes it."""
    return bool(launch.paths - {Path.LOOP_KERNELS}), launch.origin.cycles if launch.origin else float("inf")


class _Placer:
    def __init__(self, unit: Unit, arena_bytes: int, target: GpuTarget, is_straight: Callable[[Kernel], bool]) -> None:
        self.unit, self.arena_bytes, self.target, self.is_straight = unit, arena_bytes, target, is_straight
        self.setters: dict[int, list[tuple[_Setter, _Where]]] = defaultdict(list)  # By the `id` of a launch.
        self.numbers = itertools.count()

    def block(self, commands: Sequence[Command]) -> list[Command]:
        done: list[Command] = []
        for command in commands:
            command = with_blocks(command, self.block)
            if all(fits_graph(each) for block in blocks_of(command) for each in block):
                if isinstance(command, HostLoop):
                    command = self._while(command, done) if command.count is None else self._counted(command, done)
                elif isinstance(command, Branch):
                    command = self._branch(command, done)
            done.append(command)
        return done

    def _new_node(self) -> tuple[int, dict[str, Argument]]:
        node = next(self.numbers)
        return node, {"handles": NodeWord(node, "handles"), "handle": NodeWord(node, 0)}

    def _new_state(self) -> Pointer:
        state = Pointer(None, -(-self.arena_bytes // ALIGNMENT) * ALIGNMENT, dtypes.UINT64, 2)
        self.arena_bytes = state.offset + state.bytes
        return state

    def _counted(self, loop: HostLoop, before: list[Command]) -> HostLoop:
        assert loop.count is not None
        most = 2 if self.target.is_forced else _MOST_UNROLLED
        loop = replace(loop, unroll=max(min(most, _MOST_NODES_UNROLLED // max(_size(loop.body), 1), loop.stretch), 1))
        if loop.is_unrolled or not self.target.allows(Path.CONDITIONAL_NODES):
            return loop
        assert loop.count is not None
        node, words = self._new_node()
        words["state"] = self._new_state()
        self._place(
            _Setter("start_count({handles}, {handle}, {state}, {count});", words | {"count": loop.count}), before
        )
        words["every"] = min(loop.stretch, _MOST_TURNS_UNPOLLED)
        words["stop"] = NodeWord(node, "stop") if loop.count > loop.stretch else 0
        self._place(_Setter("count_turn({handles}, {handle}, {state}, {every}, {stop});", words), loop.body)
        return replace(loop, node=node)

    def _while(self, loop: HostLoop, before: list[Command]) -> HostLoop:
        if not self.target.allows(Path.CONDITIONAL_NODES):
            return loop
        node, words = self._new_node()
        words["state"], words["stop"] = self._new_state(), NodeWord(node, "stop")
        words["every"] = min(loop.stretch, _MOST_TURNS_UNPOLLED)
        text = "set_while({handles}, {handle}, widen({value}), {state}, {every}, {stop});"
        for block in [loop.condition] if loop.condition else [before, loop.body]:
            self._place(_Setter(text, words, loop.predicate), block)
        return replace(loop, node=node)

    def _branch(self, branch: Branch, before: list[Command]) -> Branch:
        if not self.target.allows(Path.CONDITIONAL_NODES):
            return branch
        node = next(self.numbers)
        words: dict[str, Argument] = {f"handle{n}": NodeWord(node, n) for n in range(len(branch.branches))}
        text = "set_branch({handles}, {{" + ", ".join(f"{{{name}}}" for name in words) + "}}, {value});"
        self._place(_Setter(text, {"handles": NodeWord(node, "handles")} | words, branch.index), before)
        return replace(branch, node=node)

    def _place(self, setter: _Setter, block: list[Command]) -> None:
        """Has the setter run by the end of the block, on the last of its value. If no kernel can, adds one."""
        if (sites := self._sites(block, setter.value)) is None:
            launch = Launch(self.unit.kernel("condition", [], [], WARP, ()), 1, WARP, 0, (), 64, ())
            block.append(launch)
            sites = [(launch, _Where.START)]
        for launch, where in sites:
            self.setters[id(launch)].append((setter, where))

    def _sites(self, block: Sequence[Command], value: Pointer | None) -> list[_Site] | None:
        """Places in the graph that ends with this block, one of which is passed after the value's last change."""
        sites: list[_Site] = []
        readers: list[Launch] = []
        for position, command in reversed(list(enumerate(block))):
            if not fits_graph(command):
                break
            if value is None or not self._writes(command, value):
                readers += [command] if isinstance(command, Launch) and not command.is_cooperative else []
                continue
            if isinstance(command, Launch) and (where := self._where(command, value)):
                return [(command, where)]
            if isinstance(command, Branch) and not readers:
                writing = [x for x in command.branches if any(self._writes(each, value) for each in x)]
                others = [block[:position]] * (len(writing) < len(command.branches))
                for each in (*writing, *others):
                    if (found := self._sites(each, value)) is None:
                        return None
                    sites += found
                return sites
            break
        return [(min(readers, key=_weight), _Where.START)] if readers else None

    def _writes(self, command: Command, value: Pointer) -> bool:
        if not isinstance(command, Launch | HostCall):
            return any(self._writes(each, value) for block in blocks_of(command) for each in block)
        places = [place for place, x in enumerate(arguments_of(command)) if _overlaps(x, value)]
        if isinstance(command, HostCall) or not places:
            return bool(places)
        parameters, _ = self.unit.parts(command.kernel)
        return not all(parameters[place].startswith("const ") for place in places)

    def _name(self, launch: Launch, value: Pointer) -> str | None:
        """That of the kernel's parameter for the value, unless it reaches that in another way too."""
        parameters, _ = self.unit.parts(launch.kernel)
        found = [(x, parameter) for x, parameter in zip(launch.arguments, parameters) if _overlaps(x, value)]
        return found[0][1].split()[-1] if len(found) == 1 and found[0][0] == value else None

    def _where(self, writer: Launch, value: Pointer) -> _Where | None:
        (_, lines), name = self.unit.parts(writer.kernel), self._name(writer, value)
        if name is None or writer.origin is None:
            return None
        if not writer.origin.tasks and not any(re.search(r"\breturn\b", line) for line in lines):
            return _Where.END
        uses = [line.strip() for line in lines if re.search(rf"\b{name}\b", line)]
        is_plain = len(uses) == 1 and uses[0].startswith(f"{name}[0] = ")
        return _Where.STORE if is_plain and self.is_straight(writer.origin) else None

    def rewritten(self, commands: Sequence[Command]) -> list[Command]:
        is_setting = lambda command: id(command) in self.setters
        return [
            self._extended(x) if isinstance(x, Launch) and is_setting(x) else with_blocks(x, self.rewritten)
            for x in commands
        ]

    def _extended(self, launch: Launch) -> Launch:
        (parameters, lines), arguments = self.unit.parts(launch.kernel), list(launch.arguments)
        for number, (setter, where) in enumerate(self.setters[id(launch)]):
            words = setter.arguments | ({"value": setter.value} if setter.value and where == _Where.START else {})
            names = {role: f"{role}_{number}" for role in words}
            for role, x in words.items():
                parameters.append(f"{memory_type(x.dtype) + '*' if isinstance(x, Pointer) else 'u64'} {names[role]}")
                arguments.append(x)
            if setter.value:
                name = names.get("value") or self._name(launch, setter.value)
                names["value"] = f"reloaded({name})" if where == _Where.END else f"{name}[0]"
            text = setter.text.format(**names)
            if where == _Where.START:
                lines.insert(0, f"if (blockIdx.x == 0 && threadIdx.x == 0) {text}")
            elif where == _Where.END:
                lines += ["__syncthreads();", f"if (threadIdx.x == 0) {text}"]
            else:
                store = next(at for at, line in enumerate(lines) if line.strip().startswith(f"{names['value']} = "))
                lines.insert(store + 1, lines[store].removesuffix(lines[store].lstrip()) + text)
        self.unit.include("conditions")
        name = self.unit.variant(launch.kernel, parameters, lines, launch.sources)
        return replace(launch, kernel=name, arguments=tuple(arguments))
