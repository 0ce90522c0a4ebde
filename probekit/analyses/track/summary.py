"""The sentences of a tracking result: its summary and its warnings."""

from probekit.analyses.track.perturbation import FOLLOWED_TO, PERTURBED_AT
from probekit.analyses.track.result import Tracking
from probekit.analyses.track.rollouts import PASSING
from probekit.analyses.track.separation import CROSSING
from probekit.analyses.track.verdict import SHRINKS, deciding_site, gain_at_states
from probekit.arrays import Floats


def unlearned_summary(accuracy: Floats, name: str, group: str) -> str:
    return (
        f"The {name} does not track {group}: only {accuracy.mean():.1%} of its answers up to step "
        f"{len(accuracy)} are right, so its handling of errors is not judged."
    )


def summary(result: Tracking, name: str, group: str) -> str:
    accuracy = result.table["accuracy"]
    passing = result.max_passing_length
    reach = (
        f"The {name} tracks {group} to length {passing:,}, with {accuracy[passing]:.1%} of "
        "its answers right"
        if passing
        else f"The {name} tracks {group} at first, but not to length {accuracy.index[0]:,}"
    )
    if passing == accuracy.index[-1]:
        reach += "; nothing longer was scored"
    return " ".join(filter(None, [f"{reach}.", _errors(result), _outlook(result)]))


def _errors(result: Tracking) -> str | None:
    if result.return_words is None or result.recovery is None:
        return "Whether it corrects errors was not measured."
    gains = result.return_words.loc[deciding_site(result.return_words)]
    gain = gains["gain"]
    if result.verdict == "corrects" and gain >= SHRINKS:  # the centroid lies between attractors
        gain = gain_at_states(gains)
    error = f"a word that returns to the same state multiplies a small error by {gain:.3g}"
    states = f"the distance between states by {gains['separation_gain']:.3g}"
    if result.verdict != "carries":
        finding = f"It {result.verdict} errors: {error}, and {states}."
    elif gain < SHRINKS:
        finding = f"It merely carries errors: {error}, but also {states}, which is no correction."
    else:
        finding = f"It merely carries errors: {error}."
    left = result.recovery["error"].iloc[-1]
    size = "below 1e-12 of" if left < 1e-12 else f"{left:.3g} times"
    steps = FOLLOWED_TO - PERTURBED_AT
    return f"{finding} Noise in its first layer is {size} its size {steps} steps later."


def _outlook(result: Tracking) -> str:
    horizon, crossing, failure = (
        result.settings["horizon"], result.crossing_time, result.failure_time
    )  # fmt: skip
    cause = "spread" if crossing == result.moving_crossing_time else "drifted"
    if crossing is not None and _inside_training(result, crossing):
        outlook = (
            f"Its states have {cause} half the distance between them by step {crossing:,}, within "
            "its training length, so it has no margin and is expected to fail past that length."
        )
    elif crossing is not None:
        outlook = (
            f"It is expected to fail around step {crossing:,}, where its states have "
            f"{cause} half the distance between them."
        )
    elif result.overflow_time is not None:
        outlook = "Its states stay apart for as long as they are finite."
    else:
        outlook = f"Its states stay apart to step {horizon:,}, so they predict no failure."
        if result.verdict != "corrects" and (result.drift_estimate or 0) > horizon:
            outlook += f" At their early drift they would meet near {result.drift_estimate:,.0f}."
    if failure is not None:
        outlook += f" Accuracy first falls below {PASSING:.0%} at step {failure:,}."
    if result.overflow_time is not None:
        outlook += f" Its state overflows at step {result.overflow_time:,}."
    return outlook


def _inside_training(result: Tracking, crossing: int) -> bool:
    """Training has already shown that the model holds there, so the step itself is no forecast."""
    return crossing < (result.settings["training_length"] or 0)


def warnings(result: Tracking) -> list[str]:
    found = []
    crossing, failure = result.crossing_time, result.failure_time
    if crossing is not None and result.moving_crossing_time is None:
        found.append(
            f"q passes {CROSSING} at step {crossing:,} against frozen centroids, and never "
            "against moving ones, which absorb a drift that all rollouts share."
        )
    if crossing is not None and (failure or result.settings["length"]) > 2 * crossing:
        found.append(
            f"Accuracy holds to over twice the crossing time of {crossing:,}, which is therefore "
            "only an early warning here. States can drift or grow without changing the answer."
        )
    if failure is not None and (crossing is None or crossing > 2 * failure):
        found.append(
            f"Accuracy fails at step {failure:,} before q gives any warning. q is a mean, so "
            "it can miss a minority of rollouts that jump to a wrong state."
        )
    if result.overflow_time is not None:
        found.append(
            f"From step {result.overflow_time:,} some outputs are not finite. They count "
            "as wrong, and R, M and q stop at the first of them."
        )
    return found
