"""The two counterexamples and the binary controls beside their published figures, and memory use.

    python benchmarks/reproduce/similarity.py [tables | memory]

The memory check writes 2 GB to a temporary folder.
"""

import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

from probekit import similarity as sim

RHO_KL = [0.887, 0.223, 0.037, 0.0055, 0.0008, 0.0001]
SLOPES = {
    "published_gap_slope": [0.5794, 0.7493, 0.8688],
    "published_final_gap": [0.5419, 0.7315, 0.8728],
    "published_log_kl_slope": [-0.157, -0.027, -0.009],
}
CONTROLS = {
    (2**-8, 7): [6.0e-3, 1.3e-3, 0.079, 0.084],
    (2**-8, 2048): [6.4e-3, 1.4e-3, 5.53, 14.5],
    (2**-3, 4): [1.7e-4, 3.2e-3, 0.244, 0.915],
    (2**-3, 64): [1.7e-4, 3.2e-3, 0.406, 10.3],
}


def tables():
    print(sim.kl_not_similarity().table.assign(reference_kl=RHO_KL).to_string(), end="\n\n")
    print(sim.gap_without_cost().table.assign(**SLOPES).to_string(), end="\n\n")
    for (q, length), published in CONTROLS.items():
        table = sim.compare_filters(sim.SwitchingHMM(2, q, means=[-1, 1]), length=length).table
        table = table[["predictive_kl", "standard_error"]].assign(published=published)
        table["errors_off"] = (table.predictive_kl - published) / table.standard_error
        print(f"q = {q:g}, {length} steps", table.to_string(), sep="\n", end="\n\n")


def memory(n=1_000_000, width=256, step=10_000):
    measures = {name: getattr(sim, name) for name in sim.IGNORES}
    measures["debiased cka"] = partial(sim.cka, debiased=True)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        x, y = (np.memmap(Path(folder) / name, np.float32, "w+", shape=(n, width)) for name in "xy")
        for start in range(0, n, step):
            shared, noise = rng.random((2, step, width), np.float32)
            x[start : start + step], y[start : start + step] = shared, shared + noise
        for name, measure in measures.items():
            tracemalloc.start()
            score = measure(x, y)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"{name}: {score:.4f}, allocating at most {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["tables", "memory"]:
        {"tables": tables, "memory": memory}[part]()
