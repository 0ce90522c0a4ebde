"""Finite groups as processes: uniform tokens, whose running product is the state."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from probekit.arrays import Floats, Ints, to_numpy
from probekit.data.tokens import names
from probekit.errors import ProbekitError, require_int, unknown
from probekit.processes.process import Process

MAX_ORDER = 1024

Named = tuple[Ints, list[str]]  # a multiplication table and the names of its elements


def group(
    name_or_table: str | Sequence[Sequence[int]] | Ints,
    *,
    generators: Sequence[int | str] | None = None,
    name: str | None = None,
    elements: Sequence[str] | None = None,
) -> Group:
    """A finite group, whose running product a model has to track.

    Args:
        name_or_table: `"C6"` (cyclic), `"S3"` (symmetric), `"A5"` (alternating), `"D4"` (dihedral,
            of order 8) or a direct product such as `"C2xC4"`. Or your own table, in which
            `table[p][q]` is the index of the product pq. The order is at most 1,024.
        generators: The elements that tokens stand for, by name or index. All, by default.
        name: How reports refer to it.
        elements: A name for each element.
    """
    if isinstance(name_or_table, str):
        table, own_names = _by_name(name_or_table)
        elements = own_names if elements is None else elements
        return Group(table, generators, name or name_or_table, elements)
    table = _as_table(name_or_table)
    return Group(table, generators, name or f"a group of order {len(table)}", elements)


class Group(Process):
    """The state after t tokens is the product x_1 x_2 ... x_t, and the belief is its one-hot.

    Attributes:
        table: `table[p, q]` is the index of pq. [S, S]
        generators: The element that each token stands for. [V]
        identity: The index of the identity, where every sequence starts.
    """

    predicts = "state"

    def __init__(
        self,
        table: Ints,
        generators: Sequence[int | str] | None,
        name: str,
        elements: Sequence[str] | None,
    ) -> None:
        self.name = str(name)
        self.states = names("elements", elements, len(table))
        self.identity = _check_axioms(table)
        self.table = table
        self.generators = self._chosen(generators)
        self.symbols = tuple(self.states[element] for element in self.generators)
        self.initial = (np.arange(len(table)) == self.identity).astype(np.float64)
        self._times_token = table[:, self.generators]
        self.table.flags.writeable = self.initial.flags.writeable = False

    @property
    def first_token(self) -> Floats:
        return np.full(self.n_symbols, 1 / self.n_symbols)

    def next_token_from(self, beliefs: Floats) -> Floats:
        return np.full((*np.shape(beliefs)[:-1], self.n_symbols), 1 / self.n_symbols)

    def _products(self, tokens: Ints) -> Ints:
        """Return the index of the running product after each token. [n, L]"""
        products = np.empty(tokens.shape, np.int64)
        product = np.full(len(tokens), self.identity)
        for t in range(tokens.shape[1]):
            product = products[:, t] = self._times_token[product, tokens[:, t]]
        return products

    def _filter(self, tokens: Ints, start: Floats | None) -> tuple[Floats, Floats]:
        products = self._products(tokens)
        beliefs = np.zeros((*tokens.shape, self.n_states))
        if start is None:
            np.put_along_axis(beliefs, products[..., None], 1.0, axis=-1)
        else:  # the mass on g moves to g times the product
            np.put_along_axis(beliefs, self.table.T[products], start[:, None], axis=-1)
        return beliefs, np.full(tokens.shape, -math.log(self.n_symbols))

    def _draw(self, uniform: Floats) -> tuple[Ints, Floats]:
        tokens = (uniform * self.n_symbols).astype(np.int64)
        return tokens, self._filter(tokens, None)[0]

    def _draw_states(self, tokens: Ints, beliefs: Floats, seed: int) -> Ints:
        return self._products(tokens)

    def _definition(self) -> dict[str, Any]:
        return {
            "kind": "group",
            "name": self.name,
            "elements": list(self.states),
            "generators": np.array(self.generators),
            "table": self.table,
        }

    def _chosen(self, generators: Sequence[int | str] | None) -> tuple[int, ...]:
        if generators is None:
            return tuple(range(self.n_states))
        if isinstance(generators, str) or not hasattr(generators, "__iter__"):
            raise ProbekitError(f"generators must be a list of elements, got {generators!r}.")
        chosen = tuple(map(self._index, generators))
        if len(set(chosen)) < len(chosen):
            raise ProbekitError("generators names an element twice. List each once.")
        reached = _reached(self.table, self.identity, chosen)
        if not reached.all():
            raise ProbekitError(
                f"These generators reach {reached.sum()} of the {self.n_states} elements of "
                f"{self.name}, and never {self.states[reached.argmin()]!r}. Add that element, or "
                "use the smaller group."
            )
        return chosen

    def _index(self, element: int | str) -> int:
        if not isinstance(element, str):
            return require_int("A generator's index", element, 0, self.n_states - 1)
        if element not in self.states:
            raise unknown("element", element, self.states)
        return self.states.index(element)


def _by_name(name: str) -> Named:
    matches = [re.fullmatch(r"([CSAD])([1-9][0-9]*)", part) for part in re.split("[x×]", name)]
    if not all(matches):
        raise ProbekitError(
            f"Unknown group {name[:60]!r}. Write C6 (cyclic), S3 (symmetric), A5 (alternating), "
            "D4 (dihedral) or a product such as C2xC4, or pass a multiplication table."
        )
    factors = [(match[1], int(match[2][:9])) for match in matches if match]
    _check_order(math.prod(_order(family, k) for family, k in factors), name[:60])
    return reduce(_direct_product, (_factor(family, k) for family, k in factors))


def _order(family: str, k: int) -> int:
    permutations = math.factorial(min(k, 20))  # far enough past the limit
    return {"C": k, "D": 2 * k, "S": permutations, "A": max(1, permutations // 2)}[family]


def _check_order(order: int, name: str) -> None:
    if order > MAX_ORDER:
        raise ProbekitError(
            f"{name} has more than {MAX_ORDER:,} elements, which is the limit. Use a smaller group."
        )
    if order < 2:
        raise ProbekitError(f"{name} has nothing to track. Use a group of at least two elements.")


def _factor(family: str, k: int) -> Named:
    if family == "C":
        return np.add.outer(np.arange(k), np.arange(k)) % k, [str(a) for a in range(k)]
    if family == "D":  # r^a s^b, with s r = r^-1 s
        b, a = np.divmod(np.arange(2 * k), k)
        table = (a[:, None] + (1 - 2 * b[:, None]) * a) % k + k * (b[:, None] ^ b)
        return table, [f"r{turns}" + "s" * flip for flip in (0, 1) for turns in range(k)]
    listed = [p for p in itertools.permutations(range(k)) if family == "S" or _is_even(p)]
    images, place_values = np.array(listed), k ** np.arange(k)[::-1]
    composed = images[:, images]  # (pq)(i) = p(q(i))
    table = np.searchsorted(images @ place_values, composed @ place_values)
    return table, ["".join(map(str, p)) for p in listed]


def _is_even(permutation: Sequence[int]) -> bool:
    return sum(a > b for a, b in itertools.combinations(permutation, 2)) % 2 == 0


def _direct_product(left: Named, right: Named) -> Named:
    pairs = left[0][:, None, :, None] * len(right[0]) + right[0][None, :, None, :]
    elements = [f"{a}_{b}" for a in left[1] for b in right[1]]
    return pairs.reshape(len(elements), len(elements)), elements


def _as_table(given: Any) -> Ints:
    shape_error = ProbekitError(
        "A multiplication table must be square, and hold the indices of its elements as whole "
        "numbers. Pass such a table, or a name such as 'S3'."
    )
    try:
        order = len(given)
    except TypeError:
        raise shape_error from None
    _check_order(order, "This table")
    try:
        table = to_numpy(given)
    except ValueError:
        raise shape_error from None
    if table.shape != (order, order) or table.dtype.kind not in "iuf":
        raise shape_error
    outside = ~np.isin(table, np.arange(order))
    if outside.any():
        p, q = np.argwhere(outside)[0]
        raise ProbekitError(
            f"table[{p}][{q}] is {table[p, q]}, which is not an element. Number the elements from "
            f"0 to {order - 1}."
        )
    return table.astype(np.int64)


def _check_axioms(table: Ints) -> int:
    """Return the index of the identity, or refuse a table that is not a group's."""
    everyone = np.arange(len(table))
    neutral = (table == everyone).all(axis=1) & (everyone == table.T).all(axis=1)
    if not neutral.any():
        raise _not_a_group("it has no identity, an e with e·g = g·e = g for every g")
    identity = int(neutral.argmax())
    invertible = ((table == identity) & (identity == table.T)).any(axis=1)
    if not invertible.all():
        raise _not_a_group(f"element {invertible.argmin()} has no inverse")

    # Light's test: it is enough that the middle factor runs over a generating set.
    middles: list[int] = []
    while not (reached := _reached(table, identity, middles)).all():
        b = int(reached.argmin())
        left, right = table[table[:, b]], table[:, table[b]]
        if (left != right).any():
            a, c = np.argwhere(left != right)[0]
            raise _not_a_group(
                f"the triple ({a}, {b}, {c}) is not associative, since ({a}·{b})·{c} = "
                f"{left[a, c]} but {a}·({b}·{c}) = {right[a, c]}"
            )
        middles.append(b)
    return identity


def _not_a_group(reason: str) -> ProbekitError:
    return ProbekitError(f"This table is not a group: {reason}. Check that table[p][q] is p·q.")


def _reached(table: Ints, identity: int, generators: Sequence[int]) -> np.ndarray:
    """Return whether each element is a product of `generators`."""
    reached, frontier = np.zeros(len(table), bool), np.array([identity])
    while len(frontier):
        reached[frontier] = True
        following = np.unique(table[frontier][:, list(generators)])
        frontier = following[~reached[following]]
    return reached
