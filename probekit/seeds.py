"""Named streams of random numbers, so that one seed never feeds two jobs the same draws."""

from enum import IntEnum

import numpy as np


class Draws(IntEnum):
    """What the numbers are for. Changing a value changes the figures that a seed gives.

    Two names share a value only where no call uses both.
    """

    ROWS = 1
    ROW_SAMPLE = 2
    SHUFFLES = 4
    IDENTITY_VECTORS = 5
    RIVAL_ROWS = 6
    UNTRAINED = 7
    TRIALS = 8
    SHUFFLED_PAIRS = 8
    RANDOM_EDITS = 9
    FRESH_SEQUENCES = 9
    HIDDEN_STATES = 12
    SHARED_PREFIXES = 13
    ATTENTION_SAMPLE = 17
    MODELS_WORDS = 21
    PROCESS_WORDS = 22
    VARY_ONE = 31

    TRAINING_BATCHES = 2
    VALIDATION = 3

    ACCURACY_ROLLOUTS = 4
    CENTROID_ROLLOUTS = 5
    PERTURBATIONS = 6


def generator(seed: int, purpose: Draws, *more: int) -> np.random.Generator:
    """`more` tells apart the uses within one purpose, such as the steps of training."""
    return np.random.default_rng([seed, int(purpose), *more])
