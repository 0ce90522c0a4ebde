"""The control of the embedding alone: what a network knows of a token without any context.

A table knows nothing of a token that it was not fitted on, while a trained embedding places that
token near its like. So with a large vocabulary a site can beat the table although the token fixes
the label.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from probekit.arrays import Ints, LazyRows, to_numpy
from probekit.data.holdout import piece_bounds
from probekit.data.rows import Rows
from probekit.evidence.controls import EMBEDDING
from probekit.evidence.readouts.features import Features
from probekit.models.model import Model

_SITE = "hook_embed"
_LEAST_SYMBOLS = 33  # with fewer, a table has seen them all


def needs_embedding(rows: Rows) -> bool:
    return rows.symbols is not None and rows.n_symbols >= _LEAST_SYMBOLS


def embedding_of(model: Model, rows: Rows) -> Features | None:
    """Return the mean embedding over each row's span, or None if unwanted or not found."""
    if not needs_embedding(rows) or _SITE not in model.sites:
        return None
    sizes = rows.position - rows.start + 1
    row, back, _ = piece_bounds(sizes, 1)
    ids, token = np.unique(rows.tokens[rows.cell[row] - back], return_inverse=True)
    shares = sparse.csr_array(((1 / sizes[row]).astype(np.float32), (row, token)))
    batches = np.array_split(ids[:, None], -(-len(ids) // model.batch_cells))
    table = np.vstack([to_numpy(model.activations(b, _SITE)[_SITE][:, 0]) for b in batches])
    means = LazyRows((len(rows), table.shape[1]), lambda part: shares[part] @ table)
    return Features.of({EMBEDDING.name: means})


def token_means(features: Features, rows: Rows) -> Features:
    """Give each row the site's mean over the rows with its token, which stands in for an embedding.

    It uses no label. A token that occurs once keeps its context, so on few rows this is severe.
    """
    assert rows.symbols is not None
    _, token, counts = np.unique(rows.symbols[rows.cell], return_inverse=True, return_counts=True)
    shares = sparse.csc_array((1 / counts[token], token, np.arange(len(token) + 1)))
    means = {site: np.zeros((len(counts), width)) for site, width in features.widths.items()}
    for part, found in features.batches(list(means)):
        seen = np.unique(token[part])
        for site, x in found.items():
            means[site][seen] += shares[:, part][seen] @ to_numpy(x).astype(float)
    return Features.of({site: _looked_up(x, token) for site, x in means.items()}, features.concat)


def _looked_up(table: np.ndarray, token: Ints) -> LazyRows:
    return LazyRows((len(token), table.shape[1]), lambda part: table[token[part]].astype("f4"))
