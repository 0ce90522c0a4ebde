"""The control of the embedding alone: what a network knows of a token without any context.

A table knows nothing of a token that it was not fitted on, while a trained embedding places that
token near its like. So with a large vocabulary a site can beat the table although the token fixes
the label.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import sparse

from probekit.arrays import Ints, LazyRows, to_numpy
from probekit.data.rows import Rows
from probekit.evidence.controls import EMBEDDING
from probekit.evidence.readouts.features import Features
from probekit.models.model import Model

_SITE = "hook_embed"
_LEAST_SYMBOLS = 33  # with fewer, a table has seen them all


def needs_embedding(rows: Rows) -> bool:
    return rows.vocabulary is not None and rows.n_symbols >= _LEAST_SYMBOLS


def embedding_of(model: Model, rows: Rows) -> Features | None:
    """Return the trained embedding of each row's token, or None if unwanted or not found."""
    if not needs_embedding(rows) or _SITE not in model.sites:
        return None
    ids, token = np.unique(rows.tokens[rows.cell], return_inverse=True)
    batches = np.array_split(ids[:, None], -(-len(ids) // model.batch_cells))
    table = np.vstack([to_numpy(model.activations(b, _SITE)[_SITE][:, 0]) for b in batches])
    return Features.of({EMBEDDING.name: _looked_up(table, token)})


def token_means(features: Features, rows: Rows) -> Features:
    """Give each row the site's mean over the rows with its token, which stands in for an embedding.

    It uses no label. A token that occurs once keeps its context, so on few rows this is severe.
    """
    _, token, counts = np.unique(rows.tokens[rows.cell], return_inverse=True, return_counts=True)
    shares = sparse.csc_array((1 / counts[token], token, np.arange(len(token) + 1)))
    means = {site: np.zeros((len(counts), width)) for site, width in features.widths.items()}
    for part, found in features.batches(list(means)):
        seen = np.unique(token[part])
        for site, x in found.items():
            means[site][seen] += shares[:, part][seen] @ to_numpy(x).astype(float)
    matrices = {site: _looked_up(x.astype(np.float32), token) for site, x in means.items()}
    return Features.of(matrices, features.concat)


def _looked_up(table: np.ndarray, token: Ints) -> LazyRows:
    return LazyRows((len(token), table.shape[1]), partial(_at, table, token))


def _at(table: np.ndarray, token: Ints, part: slice | Ints) -> np.ndarray:
    return table[token[part]]
