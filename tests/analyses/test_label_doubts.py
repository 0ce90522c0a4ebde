"""Labelled input that could give a plausible wrong number."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import probekit as pk

pytestmark = pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")
TOKENS = np.random.default_rng(0).integers(4, size=(40, 6))
PARITY = (TOKENS == 0).cumsum(axis=1) % 2
NOISE = np.random.default_rng(1).normal(size=(40, 6, 2))


def probe(*arguments, **options):
    return pk.probe_activations(*arguments, progress=False, **options)


def said(result, words):
    return any(words in warning for warning in result.warnings)


def test_copies_of_a_few_rows_are_held_out_together_unless_they_are_the_tokens():
    rng, kind = np.random.default_rng(0), np.arange(40).repeat(4)
    x, labels = rng.normal(size=(40, 48))[kind], rng.normal(size=40)[kind]
    result = probe(x, labels=labels)
    assert result.table["r2"].item() < 0.3 and said(result, "held out with its copies")
    for result in (probe(x, kind, labels=labels), probe(x[:36], labels=labels[:36])):
        assert result.table["r2"].item() > 0.7 and said(result, "split across folds")
