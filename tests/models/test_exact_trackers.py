import numpy as np
import pytest
import torch

import probekit as pk


def right_by_step(model, group, length):
    batch = group.sample(20, length)
    return (model.logits(batch.tokens).argmax(-1).numpy() == batch.beliefs.argmax(-1)).mean(axis=0)


@pytest.mark.parametrize(
    "group",
    [
        *map(pk.group, ["C2", "C3", "C6", "C2xC3", "C2xC2", "S3", "D4", "D7"]),
        pk.group("S3", generators=["102", "021"]),
        pk.group([[1, 0], [0, 1]]),
    ],
    ids=repr,
)
def test_it_is_right_at_every_step(group):
    assert (right_by_step(pk.exact_tracker(group), group, 1000) == 1).all()


@pytest.mark.parametrize(("name", "rotations"), [("C2", 2), ("C6", 6), ("S3", 3)])
def test_with_drift_it_is_wrong_once_it_has_turned_half_way_to_the_next_state(name, rotations):
    group = pk.group(name)
    right = right_by_step(pk.exact_tracker(group, drift=0.01), group, 200)
    assert (right == (0.01 * np.arange(1, 201) < np.pi / rotations)).all()


def test_it_saves_and_loads_in_full_precision(tmp_path):
    group = pk.group("S3")
    model, tokens = pk.exact_tracker(group, drift=0.01), group.sample(2, 50).tokens
    assert torch.equal(pk.load(model.save(tmp_path / "m")).logits(tokens), model.logits(tokens))


@pytest.mark.parametrize("name", ["A4", "C2xC4", "S4"])
def test_other_groups_are_refused(name):
    with pytest.raises(pk.ProbekitError, match="neither cyclic nor dihedral"):
        pk.exact_tracker(pk.group(name))
