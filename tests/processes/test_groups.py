import itertools
import re

import numpy as np
import pytest
from sympy.combinatorics import named_groups as peer

import probekit as pk

PEERS = {
    "C2": peer.CyclicGroup(2),
    "C6": peer.CyclicGroup(6),
    "S3": peer.SymmetricGroup(3),
    "C2xC4": peer.AbelianGroup(2, 4),
    "D4": peer.DihedralGroup(4),
    "D5": peer.DihedralGroup(5),
    "A4": peer.AlternatingGroup(4),
    "A5": peer.AlternatingGroup(5),
    "S5": peer.SymmetricGroup(5),
}
# The smallest loop that is not a group: an identity and inverses, but no associativity.
LOOP = [[0, 1, 2, 3, 4], [1, 0, 3, 4, 2], [2, 4, 0, 1, 3], [3, 2, 4, 0, 1], [4, 3, 1, 2, 0]]


def order_of(element, group):
    power, order = element, 1
    while power != group.identity:
        power, order = group.table[power, element], order + 1
    return order


@pytest.mark.parametrize("name", PEERS)
def test_named_groups_have_the_structure_that_sympy_gives(name):
    group, table = pk.group(name), pk.group(name).table
    orders = sorted(order_of(element, group) for element in range(group.n_states))
    assert orders == sorted(element.order() for element in PEERS[name].elements)
    assert (table == table.T).all() == PEERS[name].is_abelian
    assert (table[table] == table[:, table]).all()


def test_the_belief_is_the_one_hot_of_the_composed_permutations():
    group = pk.group("S4", generators=["1023", "1230"])
    batch = group.sample(5, 30, seed=1)
    for tokens, beliefs in zip(batch.tokens, batch.beliefs, strict=True):
        p = "0123"
        for token, belief in zip(tokens, beliefs, strict=True):
            p = "".join(p[int(i)] for i in group.symbols[token])  # (pq)(i) = p(q(i))
            assert belief.tolist() == [state == p for state in group.states]
    assert (batch.next_token == 0.5).all()
    assert np.allclose(group.log_prob(batch.tokens), np.log(0.5))


def test_going_on_from_an_uncertain_belief_agrees_with_an_hmm():
    group = pk.group("S3")
    operators = np.eye(6)[group.table.T] / 6
    start, tokens = np.arange(6) / 15, group.sample(4, 9).tokens
    expected = pk.HMM(operators, initial=group.initial).beliefs(tokens, start)
    assert np.allclose(group.beliefs(tokens, start), expected)


def test_enumeration_works_as_for_any_process():
    group = pk.group("A4")
    assert len(group.belief_graph()) == 12
    assert group.prefixes(2).probabilities == pytest.approx(np.full(144, 1 / 144))
    assert (group.optimal_loss(3) == 0).all()


def test_a_users_table_may_have_its_identity_anywhere_and_stays_theirs():
    table = np.array([[1, 0], [0, 1]])
    group = pk.group(table, name="signs", elements=["minus", "plus"])
    assert group.beliefs(group.encode(["minus", "minus", "plus"])).argmax(-1).tolist() == [0, 1, 1]
    assert table.flags.writeable


def test_a_table_that_is_not_associative_is_refused_with_a_true_triple():
    with pytest.raises(pk.ProbekitError, match="not associative") as caught:
        pk.group(LOOP)
    a, b, c = map(int, re.search(r"\((\d), (\d), (\d)\)", str(caught.value)).groups())
    assert LOOP[LOOP[a][b]][c] != LOOP[a][LOOP[b][c]]


def test_of_all_tables_of_order_three_with_identity_zero_only_one_is_accepted():
    accepted = []
    for a, b, c, d in itertools.product(range(3), repeat=4):
        try:
            accepted.append(pk.group([[0, 1, 2], [1, a, b], [2, c, d]]).table.tolist())
        except pk.ProbekitError:
            continue
    assert accepted == [[[0, 1, 2], [1, 2, 0], [2, 0, 1]]]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([[0, 0], [0, 0]], {}, "no identity"),
        ([[0, 1], [1, 1]], {}, "element 1 has no inverse"),
        ([[0, 1], [1]], {}, "must be square"),
        ([[0, 1], [1, 2]], {}, r"table\[1\]\[1\] is 2"),
        ([[0, 1], [1, 0.5]], {}, "not an element"),
        (6, {}, "must be square"),
        ("S7", {}, "limit"),
        ("S" + "9" * 5000, {}, "limit"),
        ("C64xC64", {}, "limit"),
        ("C1", {}, "nothing to track"),
        ("Q8", {}, "Unknown group"),
        ("C6", {"generators": [2]}, "reach 3 of the 6"),
        ("C6", {"generators": [1, "1"]}, "twice"),
        ("C6", {"generators": [6]}, "limit"),
        ("C6", {"generators": "1"}, "list of elements"),
        ("S3", {"generators": ["103"]}, "Unknown element"),
        ("C2", {"elements": ["a", "a"]}, "different names"),
    ],
)
def test_bad_input_is_refused(given, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.group(given, **options)
