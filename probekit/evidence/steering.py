"""How a target is written in activations, and the edit that moves it there.

Steering adds (to - now) E, where E is the regression of the activations on the target. That is the
way that they really vary with it. A readout's own weights point elsewhere: they also cancel noise.

Dimensions: R rows, c coordinates or classes, d features.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import pinvh

from probekit.arrays import Floats, like, to_numpy
from probekit.errors import ProbekitError, require_choice, require_number
from probekit.evidence.readouts.features import CONCAT, Features
from probekit.evidence.reuse import FittedProbe
from probekit.evidence.setup import activations_at
from probekit.linear.moments import Moments
from probekit.models.edit import Edit


def mean_and_precision(values: Floats, weight: Floats) -> tuple[Floats, Floats]:
    """Return the mean [c] of a target's values [R, c], and their inverse covariance [c, c].

    E is that inverse times the target's covariance with the activations.
    """
    moments = Moments.of(values, weights=weight)
    rounding = 1e-14 * moments.mean_x @ moments.mean_x  # of values that were once float32
    covariance = moments.xx / (moments.weight or 1.0)
    return moments.mean_x, pinvh(covariance, atol=rounding, rtol=1e-12)


def aimed_value(to: Any, names: Sequence[str] | None, width: int, is_classes: bool) -> Floats:
    """Return the coordinates [c] that `to` stands for: a class, a coordinate's name, or numbers."""
    if names is not None and (is_classes or isinstance(to, str)):
        require_choice("class to steer to" if is_classes else "coordinate", str(to), names)
        return np.eye(width)[list(names).index(str(to))]
    value = np.atleast_1d(to_numpy(to))
    if value.dtype.kind not in "fiub" or value.shape != (width,) or not np.isfinite(value).all():
        wanted = "a finite number" if width == 1 else f"{width} finite numbers"
        raise ProbekitError(f"The target is a quantity, so to must be {wanted}, got {to!r}.")
    return value.astype(float)


def steering_edit(
    probe: FittedProbe,
    model: Any,
    to: Any,
    strength: float,
    start: int,
    stop: int | None,
    any_model: bool,
) -> Edit:
    """Return the edit that adds strength * (to - what the probe reads) E at the probe's site."""
    target, rows, known = probe.origin.target, probe.origin.rows, probe.origin.model
    if probe.site == CONCAT:
        raise ProbekitError("An edit acts at one site, and concat is several. Pass site=.")
    aim = aimed_value(to, target.labels, target.width, target.is_classes)
    strength = require_number("strength", strength, -1e6, 1e6)
    model = probe.checked_model(model, any_model)
    if known is not None:
        model = model.translated(symbols=known.token_ids) if known.token_ids else model
        model = model.by_prefix() if known.is_by_prefix else model.whole()

    values = np.eye(target.width)[target.values] if target.is_classes else target.values
    centre, precision = mean_and_precision(values, rows.weight)
    weighted = (values - centre).T * rows.weight
    batches = activations_at(model, rows, Features(probe.widths)).batches([probe.site])
    encoding = precision @ sum(weighted[:, part] @ to_numpy(x[probe.site]) for part, x in batches)
    read = probe.readout.predict_proba if target.is_classes else probe.readout.predict

    def change(x: Any) -> Any:
        now = read(to_numpy(x.flatten(0, 1))).reshape(-1, target.width)
        return x + like(x, strength * (aim - now) @ encoding).view_as(x)

    return Edit(rows.site_and_pool(probe.site)[0], change, start, stop)
