"""Each fast way of sampling gives the tokens of the plain one."""

import numpy as np
import pytest

import probekit as pk
from probekit.processes.operators import OperatorProcess

STARTED = pk.HMM.from_matrices([[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.3, 0.7]], [1, 0])


@pytest.mark.parametrize(
    "process", [pk.mess3(), pk.rrxor(), pk.bloch_walk(), pk.random_hmm(7, 5), STARTED], ids=repr
)
def test_many_sequences_are_drawn_as_few_are_to_the_last_bit(process):
    many, few = process.sample(1030, 12), process.sample(999, 12)
    assert (many.tokens[:999] == few.tokens).all()
    assert (many.beliefs[:999] == few.beliefs).all()
    np.testing.assert_allclose(many.beliefs, process.beliefs(many.tokens), atol=1e-12)


def test_a_product_drawn_by_factor_is_the_joint_drawn_whole():
    inner = pk.product([pk.z1r(), pk.mess3()])
    product = pk.product([STARTED, inner, pk.bloch_walk(), pk.mixture([pk.even(), STARTED])])
    joint = OperatorProcess(
        product.transitions, product.initial, first=product.first, ones=product.ones,
        name="joint", symbols=None, states=None,
    )  # fmt: skip
    found, expected = product.sample(200, 10), joint.sample(200, 10)
    assert (found.tokens == expected.tokens).all()
    np.testing.assert_allclose(found.beliefs, expected.beliefs, atol=1e-12)
    np.testing.assert_allclose(product.beliefs(found.tokens), expected.beliefs, atol=1e-12)
    np.testing.assert_allclose(product.log_prob(found.tokens), joint.log_prob(found.tokens))
