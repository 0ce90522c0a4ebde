"""Erasing and steering at one site, beside random edits, and the predictions that follow.

Every edit adds a vector at one position, so the real one and its controls run as one batch.

Dimensions: m trials, d features, S states, r directions edited, H later tokens, E edits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from probekit.analyses.intervene.trials import Trials
from probekit.arrays import Floats, Ints, like, to_numpy
from probekit.data.folds import N_FOLDS
from probekit.data.rows import Rows
from probekit.divergence import kl_from_ideal
from probekit.linear.cross_validation import FoldMoments
from probekit.linear.leace import Eraser, leace
from probekit.linear.moments import Moments
from probekit.linear.ridge import RidgePath
from probekit.models.model import Edit, Model
from probekit.seeds import Draws, generator

N_RANDOM = 20
# Where each edit stands in an Outcome. Steering has no random subspaces apart from those of its
# edits of equal norm.
UNEDITED, EDITED = 0, 1
EQUAL_NORM, RANDOM_SUBSPACE = slice(2, 2 + N_RANDOM), slice(2 + N_RANDOM, 2 + 2 * N_RANDOM)

_LOG_FLOOR = math.log(1e-12)  # so that one prediction of exactly 0 does not make a mean infinite
_MAX_SHIFT_VALUES = 2**23


@dataclass(frozen=True, eq=False)
class Editor:
    """What one fold's edits are made from. It was fitted without that fold."""

    embedding: Floats  # [S, d]: the regression of the activations on the beliefs
    erasers: Mapping[str, Eraser]  # by target


@dataclass(frozen=True, eq=False)
class Outcome:
    """How far each edit leaves the model from `trials.ideal`. Arrays are [E, n, 1 + H]."""

    trials: Trials
    kl: Floats
    distance: Floats  # total variation
    undefined: bool  # whether an edit gave logits that are not numbers


def fit_editors(
    model: Model, rows: Rows, sites: Sequence[str], targets: Mapping[str, Floats]
) -> dict[str, list[Editor]]:
    """For each site, an editor for each fold."""
    stacked = np.hstack([rows.beliefs, *targets.values()])
    n_states = rows.beliefs.shape[1]  # every target is a part of the belief, and as wide
    folds: dict[str, FoldMoments] = {}
    for batch in rows.batches(model.batch_cells):
        for site, x in model.read(batch, sites).activations.items():
            if site not in folds:
                folds[site] = FoldMoments.empty(N_FOLDS, x.shape[1], stacked.shape[1])
            folds[site].update(
                x, stacked[batch.rows], rows.weight[batch.rows], rows.fold[batch.rows]
            )

    def editor(parts: FoldMoments, held: int) -> Editor:
        fitted = parts.merged(without={held})
        beliefs = Moments.of(rows.beliefs, weights=rows.weight * (rows.fold != held))
        reverse = Moments(
            fitted.weight, beliefs.mean_x, fitted.mean_x, beliefs.xx, fitted.xy[:, :n_states].T,
            np.diag(fitted.xx), beliefs.epsilon,
        )  # fmt: skip
        erasers = {
            name: leace(fitted.select(y=slice(number * n_states, (number + 1) * n_states)))
            for number, name in enumerate(targets, 1)
        }
        return Editor(RidgePath.of(reverse).fit(0.0).coef, erasers)

    return {site: [editor(folds[site], held) for held in range(N_FOLDS)] for site in sites}


class Experiment:
    """The edits of one target at one site.

    Its random edits are the same for every fold. Drawn afresh, they would average each other out
    and be too easy to beat.
    """

    def __init__(
        self, model: Model, rows: Rows, site: str, editors: Sequence[Editor], target: str, seed: int
    ) -> None:
        self.model, self.rows, self.site = model, rows, site
        self.editors, self.target = editors, target
        self.rank = max(1, *(editor.erasers[target].rank for editor in editors))
        self.width = editors[0].embedding.shape[1]
        rng = generator(seed, Draws.RANDOM_EDITS)
        gaussian = rng.normal(size=(2, N_RANDOM, self.width, self.rank))
        self._from, self._onto = np.linalg.qr(gaussian)[0]  # orthonormal, [N_RANDOM, d, r]

    def steer(self, trials: Trials) -> Outcome:
        def shifts(editor: Editor, members: Ints) -> Floats:
            return self._with_controls(trials.move[members] @ editor.embedding)

        return self._run(trials, shifts, EQUAL_NORM.stop)

    def erase(self, trials: Trials) -> Outcome:
        def shifts(editor: Editor, members: Ints) -> Floats:
            found = self.model.activations(self._prefixes(trials, members), self.site)
            x, eraser = to_numpy(found[self.site][:, -1]).astype(float), editor.erasers[self.target]
            projected = (eraser.mean - x) @ self._onto @ self._onto.swapaxes(-1, -2)
            return np.concatenate([self._with_controls(eraser.shift(x)), projected])

        return self._run(trials, shifts, RANDOM_SUBSPACE.stop)

    def _with_controls(self, shift: Floats) -> Floats:
        """Nothing, the shift [m, d], and its images in random subspaces at the same norms."""
        turned = shift @ self._from @ self._onto.swapaxes(-1, -2)
        norms = np.linalg.norm(turned, axis=-1, keepdims=True)
        turned *= np.linalg.norm(shift, axis=-1, keepdims=True) / np.where(norms > 0, norms, 1)
        return np.concatenate([[np.zeros_like(shift), shift], turned])

    def _run(
        self, trials: Trials, shifts: Callable[[Editor, Ints], Floats], n_edits: int
    ) -> Outcome:
        kl, distance = np.zeros((2, n_edits, *trials.counted.shape))
        undefined = False
        for fold, position, members in self._batches(trials, n_edits):
            lags = int(trials.counted[members].sum(axis=1).max())
            later = trials.continuation[members, : lags - 1]
            tokens = np.hstack([self._prefixes(trials, members), later])
            logits = self._logits(tokens, position, shifts(self.editors[fold], members))
            log_model = logits.cpu().double().log_softmax(-1)
            undefined |= bool(log_model.isnan().numpy()[:, trials.counted[members, :lags]].any())
            log_model = log_model.nan_to_num(-math.log(logits.shape[-1])).clamp(min=_LOG_FLOOR)
            ideal = trials.ideal[members, :lags]
            kl[:, members, :lags] = kl_from_ideal(ideal, log_model)
            distance[:, members, :lags] = np.abs(log_model.exp().numpy() - ideal).sum(axis=-1) / 2
        return Outcome(trials, kl, distance, undefined)

    def _batches(self, trials: Trials, n_edits: int) -> list[tuple[int, int, Ints]]:
        """Trials of one fold and one position, few enough to run with all their edits."""
        live = np.flatnonzero(trials.counted[:, 0])
        keys = np.column_stack([self.rows.fold, self.rows.position])[trials.rows[live]]
        batches = []
        for fold, position in np.unique(keys, axis=0).tolist():
            members = live[(keys == (fold, position)).all(axis=1)]
            cells = position + trials.counted.shape[1]
            size = min(self.model.batch_cells // cells, _MAX_SHIFT_VALUES // self.width) // n_edits
            pieces = np.array_split(members, math.ceil(len(members) / max(size, 1)))
            batches += [(fold, position, piece) for piece in pieces]
        return batches

    def _prefixes(self, trials: Trials, members: Ints) -> Ints:
        return np.array([self.rows.prefix(row) for row in trials.rows[members]])

    def _logits(self, tokens: Ints, position: int, shifts: Floats) -> torch.Tensor:
        """From `position` on, with each of the shifts [E, m, d] added there. [E, m, lags, O]"""
        together = max(1, self.model.batch_cells // tokens.size)
        found = []
        for start in range(0, len(shifts), together):
            some = shifts[start : start + together]
            change = partial(_shifted, by=some.reshape(-1, 1, self.width))
            edit = Edit(self.site, change, position, position + 1)
            logits = self.model.run(np.tile(tokens, (len(some), 1)), edits=[edit]).logits
            assert logits is not None
            found.append(logits[:, position:].unflatten(0, some.shape[:2]))
        return torch.cat(found)


def _shifted(x: torch.Tensor, by: Floats) -> torch.Tensor:
    return x + like(x, by)
