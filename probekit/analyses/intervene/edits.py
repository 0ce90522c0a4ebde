"""Erasing and steering at one site, beside random edits, and the predictions that follow.

Every edit adds a vector at each position of a window, so the real one and its controls run as one
batch.

Dimensions: n or m trials, k positions in the window, d features, c coordinates of the target,
r directions edited, H later tokens, E edits, O outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from probekit.analyses.intervene.places import EditedTarget
from probekit.analyses.intervene.trials import Trials
from probekit.arrays import Floats, Ints, like, to_numpy
from probekit.data.folds import N_FOLDS, TRAIN_ONLY
from probekit.data.rows import Rows
from probekit.divergence import kl_from_ideal
from probekit.linear.cross_validation import FoldMoments
from probekit.linear.leace import Eraser, leace
from probekit.linear.moments import Moments
from probekit.linear.ridge import RidgePath
from probekit.models.edit import Edit
from probekit.models.model import Model
from probekit.seeds import Draws, generator

N_RANDOM = 20
# Where each edit stands in an Outcome. Steering has no random subspaces apart from those of its
# edits of equal norm.
UNEDITED, EDITED = 0, 1
EQUAL_NORM, RANDOM_SUBSPACE = slice(2, 2 + N_RANDOM), slice(2 + N_RANDOM, 2 + 2 * N_RANDOM)

_LOG_FLOOR = math.log(1e-12)  # so that one prediction of exactly 0 does not make a mean infinite
_MAX_VALUES = 2**23  # of shifts or predictions held at once


@dataclass(frozen=True, eq=False)
class Editor:
    """What the edits of one target in one fold are made from."""

    embedding: Floats  # [c, d]: the regression of the activations on what is steered
    eraser: Eraser


Editors = Mapping[int, Editor]  # by fold, each fitted without it. That of TRAIN_ONLY had every row.


@dataclass(frozen=True, eq=False)
class Outcome:
    """How far each edit leaves the model from `trials.ideal`. Arrays are [E, n, 1 + H]."""

    trials: Trials
    kl: Floats
    distance: Floats  # total variation
    undefined: bool  # whether an edit gave logits that are not numbers


def fit_editors(
    model: Model, rows: Rows, sites: Sequence[str], targets: Sequence[EditedTarget]
) -> dict[tuple[str, str], Editors]:
    """By site and target."""
    moments: dict[tuple[str, EditedTarget], FoldMoments] = {}
    for batch in rows.batches(model.batch_cells):
        found, part = model.read(batch, sites).activations, batch.rows
        for target in targets:
            y = np.hstack([target.steered[part], target.values[part]])
            weight = rows.weight[part] * target.fitted[part]
            for site, x in found.items():
                if (site, target) not in moments:
                    moments[site, target] = FoldMoments.empty(N_FOLDS, x.shape[1], y.shape[1])
                moments[site, target].update(x, y, weight, target.fold[part])

    def editor(parts: FoldMoments, target: EditedTarget, fold: int) -> Editor:
        both, c = parts.merged(without={fold}), target.steered.shape[1]
        used = target.fitted & ((target.fold != fold) | (fold == TRAIN_ONLY))
        steered = Moments.of(target.steered, weights=rows.weight * used)
        reverse = Moments(
            both.weight, steered.mean_x, both.mean_x, steered.xx, both.xy[:, :c].T,
            np.diag(both.xx), steered.epsilon,
        )  # fmt: skip
        return Editor(RidgePath.of(reverse).fit(0.0).coef, leace(both.select(y=slice(c, None))))

    return {
        (site, target.name): {
            fold: editor(moments[site, target], target, fold)
            for fold in np.unique(target.fold[target.editable]).tolist()
        }
        for site in sites
        for target in targets
    }


class Experiment:
    """The edits of one target at one site.

    Its random edits are the same for every fold. Drawn afresh, they would average each other out
    and be too easy to beat.
    """

    def __init__(
        self, model: Model, rows: Rows, site: str, editors: Editors, fold: Ints, seed: int
    ) -> None:
        self.model, self.rows, self.site, self.editors, self.fold = model, rows, site, editors, fold
        self.rank = max(1, *(editor.eraser.rank for editor in editors.values()))
        self.width = next(iter(editors.values())).embedding.shape[1]
        rng = generator(seed, Draws.RANDOM_EDITS)
        gaussian = rng.normal(size=(2, N_RANDOM, 1, self.width, self.rank))
        self._from, self._onto = np.linalg.qr(gaussian)[0]  # orthonormal, [N_RANDOM, 1, d, r]

    def steer(self, trials: Trials, moves: Floats) -> Outcome:
        """`moves` [n, k, c] is what to add to the target."""

        def shifts(editor: Editor, members: Ints, x: Floats) -> Floats:
            return self._with_controls(moves[members, -x.shape[1] :] @ editor.embedding)

        return self._run(trials, moves.shape[1], shifts, EQUAL_NORM.stop)

    def erase(self, trials: Trials, where: np.ndarray) -> Outcome:
        """`where` [n, k] is true at the positions to edit."""

        def shifts(editor: Editor, members: Ints, x: Floats) -> Floats:
            projected = (editor.eraser.mean - x) @ self._onto @ self._onto.swapaxes(-1, -2)
            every = np.concatenate([self._with_controls(editor.eraser.shift(x)), projected])
            return every * where[members, -x.shape[1] :, None]

        return self._run(trials, where.shape[1], shifts, RANDOM_SUBSPACE.stop)

    def _with_controls(self, shift: Floats) -> Floats:
        """Nothing, the shift [m, k, d], and its images in random subspaces at the same norms."""
        turned = shift @ self._from @ self._onto.swapaxes(-1, -2)
        norms = np.linalg.norm(turned, axis=-1, keepdims=True)
        turned *= np.linalg.norm(shift, axis=-1, keepdims=True) / np.where(norms > 0, norms, 1)
        return np.concatenate([[np.zeros_like(shift), shift], turned])

    def _run(
        self,
        trials: Trials,
        window: int,
        shifts: Callable[[Editor, Ints, Floats], Floats],
        n_edits: int,
    ) -> Outcome:
        kl, distance = np.zeros((2, n_edits, *trials.counted.shape))
        undefined = False
        for fold, position, members in self._batches(trials, window, n_edits):
            lags = int(trials.counted[members].sum(axis=1).max())
            prefixes = self.rows.prefixes(trials.rows[members])
            found = self.model.activations(prefixes, self.site)[self.site]
            x = to_numpy(found[:, -window:]).astype(float)
            tokens = np.hstack([prefixes, trials.continuation[members, : lags - 1]])
            logits = self._logits(tokens, position, x, shifts(self.editors[fold], members, x))
            log_model = logits.cpu().double().log_softmax(-1)
            undefined |= bool(log_model.isnan().numpy()[:, trials.counted[members, :lags]].any())
            log_model = log_model.nan_to_num(-math.log(logits.shape[-1])).clamp(min=_LOG_FLOOR)
            ideal = trials.ideal[members, :lags]
            kl[:, members, :lags] = kl_from_ideal(ideal, log_model)
            distance[:, members, :lags] = np.abs(log_model.exp().numpy() - ideal).sum(axis=-1) / 2
        return Outcome(trials, kl, distance, undefined)

    def _batches(self, trials: Trials, window: int, n_edits: int) -> list[tuple[int, int, Ints]]:
        """Trials of one fold and one position, few enough to run with all their edits."""
        live = np.flatnonzero(trials.counted[:, 0])
        keys = np.column_stack([self.fold, self.rows.position])[trials.rows[live]]
        held = _MAX_VALUES // max(window * self.width, trials.ideal[0].size)
        batches = []
        for fold, position in np.unique(keys, axis=0).tolist():
            members = live[(keys == (fold, position)).all(axis=1)]
            cells = position + trials.counted.shape[1]
            size = min(self.model.batch_cells // cells, held) // n_edits
            pieces = np.array_split(members, math.ceil(len(members) / max(size, 1)))
            batches += [(fold, position, piece) for piece in pieces]
        return batches

    def _logits(self, tokens: Ints, last: int, x: Floats, shifts: Floats) -> torch.Tensor:
        """From `last` on, with each shift [E, m, k, d] added to x [m, k, d]. [E, m, lags, O]"""
        together, k = max(1, self.model.batch_cells // tokens.size), x.shape[1]
        # A recurrent state carries each edit into the next position's, where adding would count it
        # twice. So a window's activations are set to those of the unedited run, plus the shift.
        replaces = k > 1 and self.model.causal
        found = []
        for start in range(0, len(shifts), together):
            some = shifts[start : start + together]
            values = (some + x if replaces else some).reshape(-1, k, self.width)
            edits = [
                Edit(self.site, partial(_changed, values[:, step, None], replaces), at, at + 1)
                for step, at in enumerate(range(last + 1 - k, last + 1))
            ]
            logits = self.model.run(np.tile(tokens, (len(some), 1)), edits=edits).logits
            assert logits is not None
            found.append(logits[:, last:].unflatten(0, some.shape[:2]))
        return torch.cat(found)


def _changed(values: Floats, replaces: bool, x: torch.Tensor) -> torch.Tensor:
    return like(x, values) if replaces else x + like(x, values)
