"""Makes the edits and their controls, and measures the predictions that follow.

A batch of prefixes is read once, and every edit at every site reads on from there.

Dimensions: n or m trials, k positions in the window, d features, c coordinates of the target,
r directions edited, H later tokens, E edits, O outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.analyses.intervene.codes import Code, MemorySample, SiteFit
from probekit.analyses.intervene.trials import Donors, EditedTarget, Trials, Windows
from probekit.arrays import Floats, Ints, like, to_numpy
from probekit.evidence.steering import mean_and_precision
from probekit.models.edit import Edit
from probekit.models.memory import Reader
from probekit.models.resuming import CACHE
from probekit.seeds import Draws, generator

# The kinds of edit. The two random kinds have several edits each.
UNEDITED = "unedited"
ERASED = "erased"
STEERED = "steered"
RANDOM = "random"  # of the same rank and norm as erasing or steering
SUBSPACE = "subspace"  # a random one is projected out
OTHER = "other"  # steered to a value that is not the donor's
AVERAGE = "average"  # steered to the target's mean
DONOR = "donor"  # the donor's own activations
REPLACED = "replaced"  # the activations rebuilt from the donor's value alone
MEAN = "mean"  # the mean activations
_FITTED = (STEERED, RANDOM, OTHER, AVERAGE, REPLACED, MEAN)  # these take no donor's activations
# The parts of a donor's cache that are also patched in alone, besides each block's.
LATER_BLOCKS, LAST_POSITION = "later blocks", "later blocks, last position"

# The measures of a prediction: KL, total variation, and 1 if its logits are not numbers.
KL, DISTANCE, UNDEFINED = range(3)

_LOG_FLOOR = math.log(1e-12)  # so that one prediction of exactly 0 does not make a mean infinite
_MEASURED_VALUES = 2**18  # logits are measured in pieces that stay in the processor's cache
_MAX_MEMORY_RANK = 32  # of a random edit to a memory

Edits = Iterable[tuple[str, Floats]]  # each edit's kind, and the activations that it sets
Advance = Callable[[int], object]  # is told each time that some trials are done at one site
Measure = Callable[[Tensor, int], Floats]  # logits [E, m, lags, O] and their first lag, to figures


@dataclass(eq=False)
class Outcome:
    """What followed each edit at one site.

    Attributes:
        counted: Which predictions are compared. [n, 1 + H]
        measured: By kind of edit. NaN where an edit was not made, or cannot reach.
            [E, n, 1 + H, measures]
    """

    counted: np.ndarray
    measured: dict[str, Floats] = field(default_factory=dict)

    def record(self, members: Ints, found: Mapping[str, Floats]) -> None:
        """Keep the figures [E, m, lags, measures] of some trials."""
        for kind, values in found.items():
            if kind not in self.measured:
                shape = (len(values), *self.counted.shape, values.shape[-1])
                self.measured[kind] = np.full(shape, np.nan)
            self.measured[kind][:, members, : values.shape[2]] = values

    @property
    def has_undefined(self) -> bool:
        return any((self.of(kind, UNDEFINED) == 1).any() for kind in self.measured)

    def of(self, kind: str, measure: int = KL) -> Floats:
        """Return one measure [E, n, 1 + H] for a kind of edit, and NaN where it does not count."""
        if kind not in self.measured:
            return np.full((1, *self.counted.shape), np.nan)
        return np.where(self.counted, self.measured[kind][..., measure], np.nan)


@dataclass(frozen=True, eq=False)
class Design:
    """The trials of one target, which are the same at every site.

    Attributes:
        as_they_are: Go on as from their own prefix, for erasing.
        steered: Go on as from the donor.
        others: Where the control that steers to another value goes.
    """

    target: EditedTarget
    as_they_are: Trials
    steered: Trials
    donors: Donors
    others: Donors


@dataclass(frozen=True, eq=False)
class Effects:
    """Erasing and steering one target at one site. A memory is not erased.

    Attributes:
        gap: The total variation between the ideal predictions of prefix and donor. [n, 1 + H]
        has_controls: False at a site of one feature, which has no random directions.
    """

    erased: Outcome
    steered: Outcome
    gap: Floats
    rank: int
    has_controls: bool

    @property
    def parts(self) -> list[str]:
        """The parts of the donor's memory that were patched in alone."""
        return [kind for kind in self.steered.measured if kind not in (*_FITTED, UNEDITED, DONOR)]


class Prefixes:
    """Prefixes of one length, which have been read.

    Attributes:
        window: Their last tokens, which are read again under each edit of a site. [m, k]
        before: What the model remembered until the window.
        after: What it remembers of the whole prefixes.
    """

    def __init__(self, reader: Reader, tokens: Ints, window: int, sites: Sequence[str]) -> None:
        self.reader, self.window = reader, tokens[:, -window:]
        self.before = reader.read(None, tokens[:, :-window]).past
        _, self._activations, self.after = reader.read(self.before, self.window, sites)

    def at(self, site: str) -> Floats:
        """Return a site over the window [m, k, d], or a memory [m, t, W]."""
        if site in self._activations:
            return to_numpy(self._activations[site]).astype(float)
        x = to_numpy(self.after.memory()[..., self.reader.columns(site, self.after)])
        return x.astype(np.promote_types(x.dtype, np.float32), copy=False)

    def logits(self, later: Ints) -> Tensor:
        """Return the next prediction, and one after each later token [m, H]. [m, 1 + H, O]"""
        tokens = np.hstack([self.window, later])
        return self._predictions(self.before, tokens, (), 1 + later.shape[1])

    def edited(
        self, site: str, edits: Edits, later: Ints, measure: Measure, together: int
    ) -> dict[str, Floats]:
        """Make the edits, several in each pass, and return their measures by kind."""
        in_memory = site not in self._activations
        run = self._with_memory if in_memory else self._with_activations
        kinds, found, remaining = [], [], iter(edits)
        while some := list(islice(remaining, together)):
            kinds += [kind for kind, _ in some]
            logits = run(site, np.concatenate([x for _, x in some]), len(some), later)
            found.append(measure(logits.unflatten(0, (len(some), -1)), int(in_memory)))
        # A memory lacks the last position's output, so it cannot change the next prediction.
        before = [(0, 0), (0, 0), (int(in_memory), 0), (0, 0)]
        measured = np.pad(np.concatenate(found), before, constant_values=np.nan)
        return {kind: measured[np.array(kinds) == kind] for kind in dict.fromkeys(kinds)}

    def _with_activations(self, site: str, values: Floats, copies: int, later: Ints) -> Tensor:
        # A recurrent state carries each edit into the next position's, where adding a shift would
        # count it twice. So activations are set, unless they depend on later tokens.
        sets = self.reader.model.causal
        values = values if sets else values - np.tile(self.at(site), (copies, 1, 1))
        edits = [
            Edit(site, partial(_changed, values[:, at, None], sets), at, at + 1)
            for at in range(self.window.shape[1])
        ]
        tokens = np.tile(np.hstack([self.window, later]), (copies, 1))
        return self._predictions(self.before.repeated(copies), tokens, edits, 1 + later.shape[1])

    def _with_memory(self, site: str, values: Floats, copies: int, later: Ints) -> Tensor:
        memory = self.after.memory().repeat(copies, 1, 1)
        memory[..., self.reader.columns(site, self.after)] = like(memory, values)
        past = self.after.repeated(copies, memory)
        return self._predictions(past, np.tile(later, (copies, 1)), (), later.shape[1])

    def _predictions(self, past: Any, tokens: Ints, edits: Sequence[Edit], count: int) -> Tensor:
        logits = self.reader.read(past, tokens, edits=edits, predictions=count).logits
        assert logits is not None
        return logits


def _changed(values: Floats, sets: bool, x: Tensor) -> Tensor:
    return like(x, values) if sets else x + like(x, values)


class RandomEdits:
    """Random subspaces of a site.

    They are the same for every trial. Drawn afresh, they would average each other out and be too
    easy to beat.
    """

    def __init__(self, count: int, width: int, rank: int, seed: int) -> None:
        shape = (2, count, width, min(rank, width))
        self._from, self._onto = np.linalg.qr(
            generator(seed, Draws.RANDOM_EDITS).normal(size=shape)
        )[0]

    def like(self, shift: Floats) -> Iterator[Floats]:
        """Yield the image of a shift [m, k, d] in each subspace, with the same norms."""
        lengths = np.linalg.norm(shift, axis=-1, keepdims=True)
        for source, onto in zip(self._from, self._onto, strict=True):
            yield lengths * _unit(shift @ source.astype(shift.dtype)) @ onto.T.astype(shift.dtype)

    def across(self, shift: Floats) -> Iterator[Floats]:
        """Yield those images, turned to lie at right angles to the shift.

        At a narrow site, one of them would otherwise be nearly the shift itself, and no control.
        """
        lengths, along = np.linalg.norm(shift, axis=-1, keepdims=True), _unit(shift)
        for image in self.like(shift):
            yield lengths * _unit(image - along * (image * along).sum(axis=-1, keepdims=True))

    def projections(self, shift: Floats) -> Iterator[Floats]:
        """Yield the part of a shift [m, k, d] that lies in each subspace."""
        return (shift @ onto @ onto.T for onto in self._onto)


def _unit(x: Floats) -> Floats:
    norms = np.linalg.norm(x, axis=-1, keepdims=True)
    return np.asarray(x / np.where(norms > 0, norms, 1))


@dataclass(eq=False)
class Experiment:
    """Runs the trials of any target at every site.

    Attributes:
        fits: By site and target, for the sites that are not memories.
        sample: What the memories' codes are fitted on, if any site is one.
        room: How many bytes a pass may hold.
    """

    reader: Reader
    windows: Windows
    sites: Sequence[str]
    fits: Mapping[tuple[str, str], SiteFit]
    sample: MemorySample | None
    n_random: int
    seed: int
    room: float
    _random: dict[tuple[int, int], RandomEdits] = field(default_factory=dict)

    def towards_donors(self, design: Design, advance: Advance) -> dict[str, Effects]:
        """Erase the target, and steer it to each donor's value."""
        target, own, steered = design.target, design.as_they_are, design.steered
        ranks, gap = self._ranks(target), np.zeros(own.counted.shape)
        outcomes = {site: (Outcome(own.counted), Outcome(steered.counted)) for site in self.sites}
        widths = dict.fromkeys(self.sites, 0)
        for members, together in self._batches(own):
            chosen = own.rows[members]
            mine, theirs = self._read(chosen), self._read(design.donors.rows[members])
            later_own, later = _later(own, members), _later(steered, members)
            from_own, unerased = _reference(own, members, mine, mine, later_own)
            from_donor, unsteered = _reference(steered, members, mine, theirs, later)
            gap[members, : later.shape[1] + 1] = _gap(steered, members, unsteered)
            for site, (erasing, steering) in outcomes.items():
                erasing.record(members, {UNEDITED: unerased})
                steering.record(members, {UNEDITED: unsteered})
                if code := self._code(site, target, chosen, mine, later):
                    x = mine.at(site)
                    widths[site], random = x.shape[-1], self._random_edits(x, ranks[site])
                    if (site, target.name) in self.fits:
                        edits = self._erasing(site, target, chosen, x, random)
                        erasing.record(
                            members, mine.edited(site, edits, later_own, from_own, together)
                        )
                    edits = self._steering(site, design, members, x, theirs, code, random)
                    found = mine.edited(site, edits, later, from_donor, together)
                    steering.record(members, self._valid(found, design, members, code))
                advance(len(members))
        return {
            site: Effects(*outcomes[site], gap, ranks[site], widths[site] > 1)
            for site in self.sites
        }

    def towards_value(
        self,
        target: EditedTarget,
        trials: Trials,
        to: Floats,
        strengths: Sequence[float],
        metric: Callable[[Tensor], Floats] | None,
        advance: Advance,
    ) -> dict[str, Outcome]:
        """Steer the target to one value. The random edits are in order of strength.

        Without a metric, each prediction is measured by its KL from the unedited one.
        """
        ranks, outcomes = self._ranks(target), {s: Outcome(trials.counted) for s in self.sites}
        for members, together in self._batches(trials):
            chosen, later = trials.rows[members], _later(trials, members)
            mine = self._read(chosen)
            logits = mine.logits(later)
            measure = partial(_by_metric, metric) if metric else _error_from(_chances(logits))
            values, known = self._values(target, chosen, target.values)
            for site, outcome in outcomes.items():
                outcome.record(members, {UNEDITED: measure(logits[None], 0)})
                if code := self._code(site, target, chosen, mine, later):
                    x, shift = mine.at(site), code.write((to - values) * known)
                    random = self._random_edits(x, ranks[site])
                    edits = chain(
                        ((STEERED, x + size * shift) for size in strengths),
                        (
                            (RANDOM, x + size * y)
                            for size in strengths
                            for y in random.across(shift)
                        ),
                    )
                    found = mine.edited(site, edits, later, measure, together)
                    fitted = {kind: figures[:, code.is_fitted] for kind, figures in found.items()}
                    outcome.record(members[code.is_fitted], fitted)
                advance(len(members))
        return outcomes

    def _erasing(
        self, site: str, target: EditedTarget, chosen: Ints, x: Floats, random: RandomEdits
    ) -> Edits:
        known = self._values(target, chosen, target.values)[1]
        shift, to_mean = self.fits[site, target.name].erasing(target.fold[chosen], x)
        yield ERASED, x + shift * known
        yield from ((RANDOM, x + turned) for turned in random.like(shift * known))
        yield from ((SUBSPACE, x + part) for part in random.projections(to_mean * known))

    def _steering(
        self,
        site: str,
        design: Design,
        members: Ints,
        x: Floats,
        theirs: Prefixes,
        code: Code,
        random: RandomEdits,
    ) -> Edits:
        target, k, donor = design.target, theirs.window.shape[1], theirs.at(site)
        now = self._values(target, design.steered.rows[members], target.steered)[0]
        moves, known = design.donors.moves[members, -k:], design.donors.known[members, -k:, None]
        shift, is_set = code.write(moves), known if (site, target.name) in self.fits else True
        yield STEERED, x + shift
        yield from ((RANDOM, x + turned) for turned in random.across(shift))
        yield OTHER, x + code.write(design.others.moves[members, -k:])
        yield AVERAGE, x + code.write((code.centre - now) * known)
        yield DONOR, np.where(is_set, donor, x)
        yield REPLACED, np.where(is_set, code.mean + code.write(now + moves - code.centre), x)
        yield MEAN, np.where(is_set, code.mean, x)
        if site != self.reader.site:
            return
        blocks = theirs.after.blocks()
        parts: dict[str, Any] = {
            f"blocks.{index}": np.s_[..., columns] for index, columns in enumerate(blocks)
        }
        if site == CACHE and len(blocks) > 1:
            parts[LATER_BLOCKS] = np.s_[..., blocks[1].start :]
            parts[LAST_POSITION] = np.s_[:, -1, blocks[1].start :]
        for name, part in parts.items():
            patched = x.copy()
            patched[part] = donor[part]
            yield name, patched

    def _valid(
        self, found: dict[str, Floats], design: Design, members: Ints, code: Code
    ) -> dict[str, Floats]:
        """Blank the figures of the trials for which an edit does not mean what its name says."""
        tokens, cell = self.windows.rows.tokens, self.windows.rows.cell
        own, donors = design.steered.rows[members], design.donors.rows[members]
        for kind, figures in found.items():
            is_valid = code.is_fitted.copy()
            if kind not in _FITTED:
                is_valid &= design.donors.is_reached[members]
            if kind == LAST_POSITION:  # so that what differs there was carried from earlier tokens
                is_valid &= tokens[cell[own]] == tokens[cell[donors]]
            figures[:, ~is_valid] = np.nan
        return found

    def _batches(self, trials: Trials) -> Iterator[tuple[Ints, int]]:
        """Yield trials at one position, with how many edits of them fit in a pass."""
        position = self.windows.rows.position[trials.rows]
        for last in np.unique(position).tolist():
            here = np.flatnonzero(position == last)
            cost = pass_cost(self.reader, last + 1, self.windows.size, trials.counted.shape[1])
            sequences = max(1, int(self.room // cost))
            for members in np.array_split(here, math.ceil(len(here) / max(1, sequences // 8))):
                yield members, max(1, sequences // len(members))

    def _read(self, chosen: Ints) -> Prefixes:
        sites = [site for site in self.sites if site not in self.reader.memory_sites]
        return Prefixes(self.reader, self.windows.rows.prefixes(chosen), self.windows.size, sites)

    def _values(
        self, target: EditedTarget, chosen: Ints, values: Floats
    ) -> tuple[Floats, np.ndarray]:
        """Return the values [m, k, c] over each trial's window, and where they are known."""
        k = self.windows.rows.position[chosen[0]] + 1
        window = self.windows.ending_at(chosen, target)[:, -k:]
        return values[window], window[..., None] >= 0

    def _code(
        self, site: str, target: EditedTarget, chosen: Ints, mine: Prefixes, later: Ints
    ) -> Code | None:
        """Return the target's code at a site, or None for a memory that cannot be tested here."""
        fold, last = target.fold[chosen], int(self.windows.rows.position[chosen[0]])
        if fit := self.fits.get((site, target.name)):
            return fit.code(fold, last + np.arange(1 - mine.window.shape[1], 1))
        if self.sample is None or not later.size or not self.sample.reaches(last):
            return None
        whole, columns = self.sample.code(target, fold, last), self.reader.columns(site, mine.after)
        return Code(
            whole.mean[..., columns], whole.centre, lambda moves: whole.write(moves)[..., columns],
            whole.is_fitted,
        )  # fmt: skip

    def _ranks(self, target: EditedTarget) -> dict[str, int]:
        weight = self.windows.rows.weight * target.fitted
        rank = np.linalg.matrix_rank(mean_and_precision(target.values, weight)[1], hermitian=True)
        fits = {site: self.fits.get((site, target.name)) for site in self.sites}
        return {s: fit.rank if fit else min(int(rank), _MAX_MEMORY_RANK) for s, fit in fits.items()}

    def _random_edits(self, x: Floats, rank: int) -> RandomEdits:
        if (key := (x.shape[-1], rank)) not in self._random:
            self._random[key] = RandomEdits(self.n_random, *key, self.seed)
        return self._random[key]


def _reference(
    trials: Trials, members: Ints, mine: Prefixes, theirs: Prefixes, later: Ints
) -> tuple[Measure, Floats]:
    """Return the measure of error, and the unedited model's own error.

    Without a process, the unedited model stands in for the ideal observer, having read `theirs`.
    """
    logits = mine.logits(later)
    if trials.ideal is None:
        ideal = _chances(logits if theirs is mine else theirs.logits(later))
    else:
        ideal = torch.from_numpy(trials.ideal[members, : logits.shape[1]])
    measure = _error_from(ideal)
    return measure, measure(logits[None], 0)


def _error_from(ideal: Tensor) -> Measure:
    """Return the measure of each prediction's error from the probabilities [m, lags, O]."""
    entropy = -torch.special.xlogy(ideal, ideal).sum(dim=-1)

    def measure(logits: Tensor, first: int) -> Floats:
        found, wanted = [], ideal[:, first:]
        for some in logits.split(max(1, _MEASURED_VALUES // wanted.numel())):
            log_model = some.cpu().double().log_softmax(dim=-1)
            undefined = log_model[..., 0].isnan()
            log_model[undefined] = -math.log(ideal.shape[-1])
            log_model.clamp_(min=_LOG_FLOOR)
            kl = -torch.linalg.vecdot(log_model, wanted) - entropy[:, first:]
            distance = log_model.exp_().sub_(wanted).abs_().sum(dim=-1) / 2
            found.append(torch.stack([kl.clamp(min=0), distance, undefined], dim=-1).numpy())
        return np.concatenate(found)

    return measure


def pass_cost(reader: Reader, length: int, window: int, lags: int) -> float:
    """Return about how many bytes a pass holds for one edit of one prefix of some length."""
    model = reader.model
    tokens = lags - 1 + (min(window, length) if reader.skips_prefix else length)
    # A batch of the model's own choosing has 64 MB in its widest tensor, and a few of those.
    activations = 2**28 * tokens / model.cells_per_batch(length, logits=not reader.skips_head)
    memory = 8 * MemorySample.bytes_for(reader, np.array(length + lags))
    return float(activations + memory + 16 * lags * (model.n_outputs or 1))


def _later(trials: Trials, members: Ints) -> Ints:
    """Return the tokens after some trials' edits, as far as any prediction counts."""
    return trials.continuation[members, : trials.counted[members, 1:].sum(axis=1).max()]


def _chances(logits: Tensor) -> Tensor:
    return logits.cpu().double().softmax(dim=-1)


def _gap(trials: Trials, members: Ints, unedited: Floats) -> Floats:
    if trials.ideal is None or trials.own is None:
        return unedited[0, ..., DISTANCE]
    apart = np.abs(trials.ideal[members] - trials.own[members]).sum(axis=-1) / 2
    return apart[:, : unedited.shape[2]]


def _by_metric(metric: Callable[[Tensor], Floats], logits: Tensor, _first: int) -> Floats:
    return metric(logits.flatten(0, 2)).reshape(*logits.shape[:3], 1)
