import numpy as np
import pytest

import probekit as pk
from probekit.data.rows import distinct_prefixes
from probekit.evidence.data_checks import unlikely_data_warnings

PROCESSES = [pk.mess3(), pk.rrxor(), pk.random_hmm(5, 40), pk.bloch_walk(), pk.group("S3")]


def warnings(process, tokens):
    return unlikely_data_warnings(process, distinct_prefixes(tokens, process.n_symbols))


@pytest.mark.parametrize("process", PROCESSES, ids=str)
def test_its_own_samples_pass_however_few_short_or_repeated(process):
    for seed, (n, length) in enumerate([(20, 6), (300, 4), (300, 12), (1, 3000)] * 5):
        tokens = process.sample(n, length, seed).tokens
        assert warnings(process, tokens) == warnings(process, np.repeat(tokens, 20, axis=0)) == []


@pytest.mark.parametrize("process", [pk.mess3(), pk.mess3(0.15, 0.6), pk.group("S3")], ids=str)
def test_padding_with_zeros_is_noticed(process):
    tokens = process.sample(300, 12).tokens * (np.arange(12) < 4 + np.arange(300)[:, None] % 9)
    assert f"the symbol {process.symbols[0]!r}" in warnings(process, tokens)[0]


def test_uniform_tokens_get_no_verdict():
    process, tokens = pk.mess3(), np.random.default_rng(0).integers(3, size=(300, 8))
    untrained = [np.random.default_rng(seed).normal(size=(3, 3))[tokens] for seed in range(2)]
    result = pk.probe_activations(process.beliefs(tokens), tokens, process, untrained=untrained)
    assert "would hardly produce" in result.warnings[0]
    assert result.verdict is None and "in doubt" in result.summary
