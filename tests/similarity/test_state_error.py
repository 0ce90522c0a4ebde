import numpy as np
import pytest
import torch
from torch import nn

import probekit as pk
from probekit import similarity as sim


class Observer(nn.Module):
    """Holds the exact belief, until it forgets everything from position `forgets` on."""

    def __init__(self, process, forgets):
        super().__init__()
        self.process, self.forgets, self.state = process, forgets, nn.Identity()

    def forward(self, tokens):
        # The adapter tries arbitrary tokens, so the process must allow them all.
        beliefs = self.process.beliefs(tokens)
        beliefs[:, self.forgets :] = self.process.initial
        self.state(torch.tensor(beliefs))
        return torch.tensor(self.process.next_token_from(beliefs)).log()


def measured(process, forgets, **options):
    model = pk.wrap(Observer(process, forgets), sites=["state"], logits=True)
    return sim.state_cost(model, process, training_length=6, **options)


def test_forgetting_past_the_training_length_costs_what_enumeration_says(tmp_path):
    process = pk.mess3(x=0.05, alpha=0.85)
    result = measured(process, forgets=6, length=7, n_sequences=4000)
    assert result.table.loc["within_training", ["gap", "kl", "reverse_kl"]].max() < 1e-6

    words, past = process.prefixes(7), result.table.loc["past_training"]
    beliefs, ideal = process.beliefs(words.tokens)[:, -1], process.next_token(words.tokens)[:, -1]
    for column, values in {
        "gap": np.abs(beliefs - 1 / 3) / 2,
        "kl": ideal * np.log(3 * ideal),
        "reverse_kl": -np.log(3 * ideal) / 3,
    }.items():
        assert past[column] == pytest.approx(words.probabilities @ values.sum(1), rel=0.03)
    # Mess3 shrinks every direction alike: once by the transition, once by the emission.
    assert past.sensitivity == pytest.approx((1 - 3 * 0.05) * (3 * 0.85 - 1) / 2)

    rare = np.exp(process.log_prob(words.tokens))[:, :6] < 1 / 6
    counts = result.by_steps_since_rare["tokens"] / 4000
    assert counts["0"] == pytest.approx(words.probabilities @ rare.sum(1), rel=0.05)
    before = (rare.cumsum(1) == 0).sum(1)
    assert counts["none yet"] == pytest.approx(words.probabilities @ before, rel=0.05)
    assert "Past length 6, up to 7" in result.save(tmp_path).read_text()


def test_a_gap_that_the_decoder_cannot_see_costs_nothing():
    # The belief names the last token, but the next one is a fair coin whatever the state.
    process = pk.HMM([[[0.5, 0], [0.5, 0]], [[0, 0.5], [0, 0.5]]])
    past = measured(process, forgets=6).table.loc["past_training"]
    assert past.gap == pytest.approx(0.5)
    assert max(past.sensitivity, past.kl) < 1e-9


def test_what_cannot_be_measured_is_said():
    process = pk.rrxor()
    model = pk.recurrent(process, "gru", d_model=8)
    result = sim.state_cost(model, process, training_length=8, length=8, rare=0, n_sequences=64)
    assert np.isinf(result.table.at["within_training", "reverse_kl"])
    for said in ("is infinite", "past the training length", "Raise rare", "far from"):
        assert any(said in warning for warning in result.warnings), said
    assert all(result.plot(kind).axes for kind in result.plots())
    with pytest.raises(pk.ProbekitError, match="rare must be"):
        sim.state_cost(model, process, rare=2)


def test_a_generalised_state_has_no_total_variation():
    walk = pk.bloch_walk()
    model = pk.recurrent(walk, "gru", d_model=8, d_state=8)
    cost = sim.state_cost(model, walk, training_length=5, n_sequences=50, progress=False)
    assert cost.table[["gap", "untrained_gap", "sensitivity"]].isna().all().all()
    assert (cost.table["kl"] > 0).all() and "total variation" not in cost.summary
    assert cost.plot().axes
