"""Sharding propagation: spreads splits along factors, forwards and backwards, until nothing changes.

A split only ever grows, so the first offer to reach an array wins, and the order of the offers is the whole policy.
The method follows GSPMD (Xu et al., 2021).
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from fjax.compiler.errors import ShapeError
from fjax.compiler.ir import Atom, Equation, Literal, Program, Var
from fjax.compiler.lists import cut
from fjax.compiler.partition.factors import Choice, Place, Rule, alike, can_pad, rule_of
from fjax.compiler.partition.grid import Axes, Constraint, Grid, Split, Wish
from fjax.compiler.partition.manual import Manual
from fjax.compiler.partition.preparing import prepare
from fjax.compiler.primitive import Identity, Primitive
from fjax.compiler.primitives import views
from fjax.compiler.primitives.calls import Cond
from fjax.compiler.primitives.checkpoint import Barrier
from fjax.compiler.primitives.contractions import Bilinear
from fjax.compiler.primitives.elementwise import Elementwise
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.symbolic.dims import estimate, product

_KEEPS_ELEMENTS = Elementwise | Identity | views.Reshape | views.Transpose
_LONGEST_RECIPE = 100  # Operations in a row. They are written by recursion.


class _Turn(IntEnum):
    """When an offer is heard."""

    CONSTRAINED = 0  # From a constraint, through equations that keep their elements.
    PLAIN = 1  # Through such equations.
    CROSSING = 2  # Through any other, in the order of `_standings`.
    CONTESTED = 3  # It would move an array that is split another way. In the program's order, the cheapest wins.


class _Node(NamedTuple):
    """An equation, or a link between arrays that are one value, as a loop's carry is."""

    atoms: Sequence[Atom]
    operand_count: int
    rule: Rule
    primitive: Primitive | None
    chosen: list[Axes]  # For each factor.


class Propagation:
    """The splits of a prepared program's variables, and of its equations' factors, over `grid.factored()`."""

    def __init__(
        self,
        program: Program,
        grid: Grid,
        inputs: Sequence[Wish],
        outputs: Sequence[Wish | None] | None,
        constraint: Constraint,
    ) -> None:
        self.coarse, self.grid, self.constraint = grid, grid.factored(), constraint
        self.definitions: dict[Atom, Equation] = {}
        # What comes from scalars and positions alone, with the length of its recipe. Any rank can make any piece.
        self.recipes: dict[Atom, int] = {}
        self.wished: dict[
            int, list[Atom]
        ] = {}  # By an equation's id: variables that are split as it wants its operands.
        self._nodes: list[_Node] = []
        self._node_of: dict[Atom, _Node] = {}
        self._splits: dict[Atom, list[Axes]] = {}
        self._fixed: dict[tuple[Atom, int], _Turn] = {}
        for var, wish in zip(program.inputs, inputs, strict=True):
            self._fix(var, wish, _Turn.PLAIN)
        self._add(program)
        wishes = outputs or [None] * len(program.outputs)
        ends = [x if wish is None else self._wish(x, wish, _Turn.PLAIN) for x, wish in zip(program.outputs, wishes)]
        self._spread(self._standings(program))
        self.outputs = [grid.coarsen(self.all_axes(atom), atom.type.shape) for atom in ends]

    def all_axes(self, atom: Atom) -> Split:
        return tuple(self._splits.get(atom) or [()] * atom.type.ndim)

    def _real(self, split: Sequence[Axes]) -> Split:
        return tuple(axes and tuple(name for name in axes if self.grid.size([name]) > 1) for axes in split)

    def split(self, atom: Atom) -> Split:
        """Without axes of size 1, which matter only to the shardings that results report."""
        return self._real(self.all_axes(atom))

    def refine(self, split: Split) -> Split:
        """A split over the grid that was given, in the same form."""
        return self._real([axes or () for axes in self.coarse.refine(split)])

    def choice(self, equation: Equation) -> tuple[Rule, Choice] | None:
        """Its rule, if it has one, and the axes that each factor is split over."""
        node = self._node_of.get(equation.outputs[0]) if equation.outputs else None
        if node is None:
            return None
        rule, chosen = node.rule, node.chosen
        if rule.anchor is not None:
            held = self.shares(rule, rule.anchor, self.split(node.atoms[rule.anchor]))
            taken = {name for axes in held for name in axes}
            chosen = [own or (axes if taken.isdisjoint(axes) else ()) for own, axes in zip(held, chosen)]
        return rule, self._real(chosen)

    def shares(self, rule: Rule, array: int, split: Split) -> Choice:
        """The axes of each factor, if one array's split decides."""
        found = {
            n: own for axis, axes in enumerate(split) for n, own in rule.shares((array, axis), axes, self.grid).items()
        }
        return tuple(found.get(number, ()) for number in range(len(rule.factors)))

    def _fix(self, var: Atom, wish: Wish, turn: _Turn, may_pad: bool = False) -> None:
        is_uneven = lambda n, axes: axes and n % self.coarse.size(axes) != 0
        names = [name for axes in wish for name in axes or ()]
        is_valid = len(wish) == var.type.ndim and len(set(names).intersection(self.coarse.names)) == len(names)
        if is_valid and may_pad:
            wish = tuple(() if is_uneven(n, axes) and not can_pad(n) else axes for n, axes in zip(var.type.shape, wish))
        elif not is_valid or any(map(is_uneven, var.type.shape, wish)):
            raise ShapeError(
                f"{var.type} cannot be split as {wish} over {dict(zip(self.coarse.names, self.coarse.sizes))}.",
                "Use each axis at most once, and only on an axis of the array whose size it divides.",
            )
        self._splits[var] = [axes or () for axes in self.coarse.refine(wish)]
        self._fixed |= {(var, axis): turn for axis, axes in enumerate(wish) if axes is not None}

    def _wish(self, atom: Atom, wish: Wish, turn: _Turn = _Turn.CONSTRAINED) -> Atom:
        """A variable for the same value, split as wished."""
        self._fix(copy := Var(atom.type), wish, turn)
        self._link(atom, copy)
        return copy

    def _link(self, *atoms: Atom, barred: Axes = ()) -> None:
        """Of these, stacks have further first axes. The `barred` axes count as used, so they do not pass."""
        ndim = min(atom.type.ndim for atom in atoms)
        rule = alike(tuple(atom.type.shape for atom in atoms), tuple(atom.type.ndim - ndim for atom in atoms))
        self._nodes.append(_Node(atoms, 1, rule, None, [*[()] * len(rule.factors), barred]))

    def _links(self, *columns: Sequence[Atom]) -> None:
        for atoms in zip(*columns, strict=True):
            self._link(*atoms)

    def _add(self, program: Program) -> None:
        for equation in program.equations:
            primitive, inputs, outputs, _ = equation
            self.definitions |= dict.fromkeys(outputs, equation)
            match primitive:
                case Manual():
                    operands, results = primitive.wishes(self.coarse)
                    self.wished[id(equation)] = list(map(self._wish, inputs, operands))
                    for var, wish in zip(outputs, results):
                        self._fix(var, wish, _Turn.CONSTRAINED)
                    if inside := primitive.inside(self.coarse):
                        self._add(block := prepare(inside[0]))
                        for atoms in zip((*self.wished[id(equation)], *outputs), (*block.inputs, *block.outputs)):
                            self._link(*atoms, barred=self.coarse.refine((inside[1],))[0] or ())
                case Transfer(place) if (asked := self.constraint(place, inputs[0].type)) is not None:
                    self._fix(outputs[0], asked, _Turn.CONSTRAINED, may_pad=True)
                    self._link(*inputs, *outputs)
                case Barrier():
                    self._links(inputs, outputs)
                case Cond(branches):
                    self._links(inputs[1:], *(branch.inputs for branch in branches))
                    for branch in branches:
                        self._add(branch)
                    self._links(*(branch.outputs for branch in branches), outputs)
                case While(condition, body):
                    self._links(inputs, body.inputs, condition.inputs)
                    self._add(condition)
                    self._add(body)
                    self._links(body.outputs, body.inputs[primitive.constant_count :], outputs)
                case Scan(body, _, _, count):
                    self._links(inputs, body.inputs)
                    self._add(body)
                    (carry, rows), (last, stacks) = cut(body.outputs, count), cut(outputs, count)
                    self._links(carry, primitive.groups(body.inputs)[1], last)
                    self._links(rows, stacks)
                case _ if (rule := rule_of(equation, self.definitions)) is not None:
                    node = _Node((*inputs, *outputs), len(inputs), rule, primitive, [()] * len(rule.factors))
                    self._node_of[outputs[0]] = node
                    lengths = [self.recipes.get(x, _LONGEST_RECIPE) for x in inputs if x.type.size != 1]
                    is_simple = isinstance(
                        primitive, _KEEPS_ELEMENTS | views.Broadcast | views.Iota | views.Uninitialized
                    )
                    if is_simple and outputs[0].type.size != 1 and max(lengths, default=0) < _LONGEST_RECIPE:
                        self.recipes[outputs[0]] = max(lengths, default=0) + 1
                    else:
                        self._nodes.append(node)

    def _is_tracked(self, atom: Atom) -> bool:
        return not isinstance(atom, Literal) and atom not in self.recipes

    def _standings(self, program: Program) -> dict[tuple[int, int], int]:
        """An order of the nodes' factors, which decides between two that want one axis of the grid.

        Factors that share an array's axis are one *dimension* of the model. The batch should come first, so that
        weights that are split over its axis come to it. It is in most of the arithmetic. A weight's dimension may be
        too, but that is both summed over and in many results, when the program trains it.
        """
        parents: dict[Hashable, Hashable] = {}

        def root(key: Hashable) -> Hashable:
            while (parent := parents.setdefault(key, key)) != key:
                parents[key] = parents[parent]
                key = parents[key]
            return key

        for at, node in enumerate(self._nodes):
            for (array, axis), numbers in node.rule.along.items():
                for number in numbers if self._is_tracked(node.atoms[array]) else ():
                    parents[root((node.atoms[array], axis))] = root((at, number))
        dimensions = {(at, n): root((at, n)) for at, node in enumerate(self._nodes) for n in range(len(node.chosen))}
        work, contracted = Counter[Hashable](), set[Hashable]()
        for at, (atoms, _, rule, primitive, _) in enumerate(self._nodes):
            if isinstance(primitive, Bilinear):
                cost = estimate(atoms[2].type.size * product(primitive.reduced_shape([x.type for x in atoms[:2]])))
                work.update(dict.fromkeys((dimensions[at, n] for n in range(len(rule.factors))), cost))
                contracted.update(dimensions[at, n] for n, each in enumerate(rule.factors) if each.places[-1][0] != 2)
        returned = Counter(root((atom, axis)) for atom in program.outputs for axis in range(atom.type.ndim))
        most = max(work.values(), default=0)
        standing = lambda each: (
            4 * work[each] < most,
            returned[each] * (each in contracted),
            -work[each],
            each in contracted,
        )
        order = {each: n for n, each in enumerate(sorted(dict.fromkeys(dimensions.values()), key=standing))}
        return {key: order[each] for key, each in dimensions.items()}

    def _spread(self, standings: dict[tuple[int, int], int]) -> None:
        uses: dict[Atom, list[tuple[int, int]]] = {}
        for at, node in enumerate(self._nodes):
            for array, atom in enumerate(node.atoms):
                if self._is_tracked(atom):
                    uses.setdefault(atom, []).append((at, array))
        offers: list[tuple[Any, ...]] = []

        def offer(atom: Atom, axis: int, turn: _Turn) -> None:
            for at, array in uses.get(atom, ()):
                _, count, rule, primitive, _ = self._nodes[at]
                if (array, axis) in rule.along:
                    is_plain = primitive is None or isinstance(primitive, _KEEPS_ELEMENTS)
                    own = min(turn, _Turn.PLAIN) if is_plain else _Turn.CROSSING
                    standing = standings[at, rule.along[array, axis][0]]
                    heapq.heappush(offers, (own, standing, array >= count, at, array, axis))

        for (atom, axis), turn in self._fixed.items():
            if self._splits[atom][axis]:
                offer(atom, axis, turn)
        while offers:
            turn, _, _, at, array, axis = heard = heapq.heappop(offers)
            node, place = self._nodes[at], (array, axis)
            for number, axes in node.rule.shares(place, self._splits[node.atoms[array]][axis], self.grid).items():
                if not (more := _addition(node.chosen, number, axes)):
                    continue
                places = node.rule.factors[number].places
                if any(self._contests(node, each, more) for each in places):
                    contested = _Turn.CONTESTED, at, self._cost(node, places, more), at, *place
                    if contested[:3] != heard[:3]:  # It waits, or its cost has changed while it did.
                        heapq.heappush(offers, contested)
                        break
                node.chosen[number] += more
                for n, own in places:
                    if self._grow(node.atoms[n], own, node.rule.axes((n, own), node.chosen, self.grid)):
                        offer(node.atoms[n], own, turn)

    def _contests(self, node: _Node, place: Place, axes: Axes) -> bool:
        split = self._splits.get(node.atoms[place[0]], ())
        return any(axis != place[1] and not set(axes).isdisjoint(own) for axis, own in enumerate(split))

    def _cost(self, node: _Node, places: Sequence[Place], axes: Axes) -> int:
        """Roughly the elements that a rank receives, if the factor in these places is split over the axes."""
        total, own = 0, dict(places)
        for array, atom in enumerate(node.atoms):
            if array in own:  # An all-to-all, at worst.
                total += (
                    self._contests(node, (array, own[array]), axes) * estimate(atom.type.size) // self.grid.size(axes)
                )
            elif array >= node.operand_count or self._contests(node, (array, -1), axes):  # A sum, or a gather.
                total += estimate(atom.type.size)
        return total

    def _grow(self, atom: Atom, axis: int, axes: Axes) -> bool:
        if not self._is_tracked(atom) or (atom, axis) in self._fixed:
            return False
        split = self._splits.setdefault(atom, [()] * atom.type.ndim)
        split[axis] += (more := _addition(split, axis, axes))
        return bool(more)


def _addition(split: Sequence[Axes], at: int, offered: Axes) -> Axes:
    """What an offer adds to one entry of a split. It must begin as that does, and may use no axis again."""
    own = split[at]
    more = offered[len(own) :] if offered[: len(own)] == own else ()
    return more[: next((n for n, name in enumerate(more) if any(name in axes for axes in split)), len(more))]
