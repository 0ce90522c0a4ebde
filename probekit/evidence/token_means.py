"""A site with its context averaged away: each row gets the mean of the rows with its token.

A table of tokens knows nothing of a token that it was not fitted on, while a trained embedding
places that token near its like. So with a large vocabulary a site can add to the table although the
token fixes the label. These means know as much of a rare token as the site does. They use no label.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import sparse

from probekit.arrays import Ints, LazyRows, to_numpy
from probekit.data.rows import Rows
from probekit.evidence.controls import CURRENT_TOKEN
from probekit.evidence.dataset import Dataset
from probekit.evidence.readouts.features import Features


def needs_token_means(dataset: Dataset) -> bool:
    """They go with the control of the current token, for labels."""
    has_control = CURRENT_TOKEN.features(dataset.rows, dataset.process, 1) is not None
    return dataset.request.is_by_position and has_control


def token_means(features: Features, rows: Rows) -> Features:
    _, token, counts = np.unique(rows.tokens[rows.cell], return_inverse=True, return_counts=True)
    shares = sparse.csc_array((1 / counts[token], token, np.arange(len(token) + 1)))
    means = {site: np.zeros((len(counts), width)) for site, width in features.widths.items()}
    for part, found in features.batches(list(means)):
        seen = np.unique(token[part])
        for site, x in found.items():
            means[site][seen] += shares[:, part][seen] @ to_numpy(x).astype(float)
    matrices = {
        site: LazyRows((len(rows), x.shape[1]), partial(_at, x.astype(np.float32), token))
        for site, x in means.items()
    }
    return Features.of(matrices, features.concat)


def _at(means: np.ndarray, token: Ints, part: slice) -> np.ndarray:
    return means[token[part]]
