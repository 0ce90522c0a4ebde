"""Times probekit against its peers, in one process with the same threads.

    python -m benchmarks [NAME ...]

Each contest checks that both sides give the same answer.
"""

import os
import platform
import sys
import time
from functools import partial

import torch

from benchmarks import busy, contests, scaling
from benchmarks.classes import classes

CONTESTS = {  # name: (the work, the peer, the contest)
    "activations": ("Activations of every Mess3 prefix", "run_with_cache", contests.activations),
    "probe": ("Default probe, with controls", "cache and LinearRegression", contests.probe),
    "ridge": ("RidgeProbe, 100,000 x 256", "RidgeCV", contests.ridge),
    "few-rows": ("1,200 x 2,048, four untrained", "5 RidgeCV", partial(contests.wide, 1200, 2048)),
    "many-rows": (
        "10,000 x 1,024, four untrained",
        "5 RidgeCV",
        partial(contests.wide, 10_000, 1024),
    ),
    "classes": ("Ten classes, 50,000 x 768, with controls", "LogisticRegressionCV", classes),
    "sample": ("Sampling Mess3, 10,000 x 100", "hmmlearn", contests.sampling),
    "product": ("Sampling five Mess3, 256 x 32", "hmmlearn", contests.sampling_a_product),
    "baum-welch": ("Baum-Welch iteration, 64 states", "hmmlearn", contests.baum_welch),
    "train": ("300 training steps", "a loop over the bridge", contests.training),
}
TABLES = {
    "busy": busy.main,
    "scaling": scaling.growth,
    "large": scaling.large_inputs,
    "gpt2": scaling.gpt2,
}
_SECONDS_EACH = 25
_SECONDS_FOR_TWO = 300  # a contest that takes longer is run once


def best_times(ours, *peers):
    """The least of up to five runs of each, taken in turns. The peer is the fastest one."""
    times, began = [], time.perf_counter()
    while len(times) < 5:
        if time.perf_counter() - began > (_SECONDS_FOR_TWO if len(times) < 2 else _SECONDS_EACH):
            break
        times.append([seconds(function) for function in (ours, *peers)])
    return min(turn[0] for turn in times), min(min(turn[1:]) for turn in times)


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def main(names):
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}\n"
    )
    print("| Work | Peer | probekit (s) | Peer (s) | Speed-up |\n|---|---|--:|--:|--:|")
    for name, (work, peer, contest) in CONTESTS.items():
        if name in names:
            ours, theirs = best_times(*contest())
            print(
                f"| {work} | {peer} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.3g}x |",
                flush=True,
            )
    for name, table in TABLES.items():
        if name in names:
            table()


if __name__ == "__main__":
    known = [*CONTESTS, *TABLES]
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(f"Choose from: {', '.join(known)}.")
    main(sys.argv[1:] or known)
