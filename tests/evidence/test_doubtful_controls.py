"""A network that was never trained must not pass because its controls are wrong."""

from functools import cache

import numpy as np
import pytest
from torch import nn

import probekit as pk
from probekit.errors import NoUntrainedTwin

PROCESS, SITE = pk.mess3(), "blocks.0.state"
TOKENS = PROCESS.sample(300, 9).tokens


@cache
def network(seed):
    return pk.recurrent(PROCESS, "gru", d_model=8, d_state=8, seed=seed)


def read(seed, tokens=TOKENS):
    return network(seed).activations(tokens, SITE)[SITE].numpy()


def probe(untrained):
    """The exact belief, which would pass against any real control."""
    beliefs = PROCESS.beliefs(TOKENS) @ np.random.default_rng(0).normal(size=(3, 8))
    return pk.probe_activations(beliefs, TOKENS, PROCESS, untrained=untrained, progress=False)


FAULTS = {
    "another sample": (lambda s: read(s, PROCESS.sample(300, 9, 1).tokens), "do not follow"),
    "another order": (lambda s: read(s)[::-1], "do not follow"),
    "time reversed": (lambda s: read(s)[:, ::-1], "Such a control"),
    "noise": (lambda s: np.random.default_rng(s).normal(size=(300, 9, 8)), "do not follow"),
    "a BOS row": (lambda s: np.pad(read(s), ((0, 0), (1, 0), (0, 0)))[:, :-1], "BOS row"),
    "the position alone": (lambda s: np.tile(read(s)[:1], (300, 1, 1)), "current token"),
    "zeros": (lambda s: np.zeros((300, 9, 8)), "same at every row"),
}


def test_sound_controls_give_a_verdict():
    result = probe([read(seed) for seed in range(4)])
    assert result.verdict == "held" and not result.warnings


@pytest.mark.parametrize("fault", FAULTS)
def test_one_doubtful_control_leaves_no_verdict(fault):
    spoil, message = FAULTS[fault]
    result = probe([read(0), read(1), spoil(2)])
    assert result.verdict is None and result.table["supported"].isna().all()
    assert "untrained[2]" in result.warnings[0] and message in result.warnings[0]


def test_copies_of_one_network_are_one_draw_which_cannot_decide():
    result = probe([read(0), read(1), read(0)])
    assert result.settings["untrained_draws"] == {"given": 2} and "repeat" in result.warnings[0]
    result = probe([read(0), read(0), read(0).astype(np.float16)])
    assert "all repeat one" in result.warnings[0]
    assert result.verdict is None and result.table["supported"].isna().all()


def test_a_model_with_no_twin_has_a_score_and_no_verdict(monkeypatch):
    def refuse(self, seed):
        raise NoUntrainedTwin("No untrained twin can be made.")

    model = pk.wrap(nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3)), sites=["0"])
    monkeypatch.setattr(type(model), "untrained", refuse)
    result = pk.probe(model, PROCESS, length=6, progress=False)
    assert result.verdict is None and "No untrained twin can be made." in result.warnings


def test_every_analysis_shows_the_same_untrained_level():
    models, options = (network(0), network(1)), {"length": 6, "progress": False}
    compared = pk.compare(*models, PROCESS, **options).models
    for model, (_, line) in zip(models, compared.iterrows(), strict=True):
        probed = pk.probe(model, PROCESS, sites=line["belief_site"], **options).table
        assert line["untrained_belief_r2"] == pytest.approx(probed["untrained_r2"].item())
