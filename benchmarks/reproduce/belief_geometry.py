"""Probes the released checkpoints of Shai et al. (2024), beside the figures to match.

    python benchmarks/reproduce/belief_geometry.py FOLDER

FOLDER holds mess3/ and rrxor/ from github.com/adamimos/epsilon-transformers.
"""

import sys
import warnings
from pathlib import Path

import probekit as pk

LAST = "blocks.3.hook_resid_post"
MESS3_MSE = {64000: 0.011825, 640000: 0.008408, 3187200: 0.002481, 629209600: 0.000386}


def main(folder):
    warnings.simplefilter("ignore", pk.ProbekitWarning)
    stages = pk.probe_checkpoints(
        folder / "mess3",
        pk.mess3(),
        sites=LAST,
        protocol="in_sample",
        max_rows=100_000,
        untrained_draws=2,
    )
    for tokens, published in MESS3_MSE.items():
        mse = stages.results[tokens].table.at[LAST, "mse"]
        print(f"Mess3 in-sample MSE at {tokens:,} tokens: {mse:.6f} (published {published})")
    model = pk.load(folder / "mess3")
    print(pk.probe(model, pk.mess3()), end="\n\n")
    print(pk.probe(model, pk.mess3(0.15, 0.6), sites=LAST, max_rows=10_000), end="\n\n")

    model = pk.load(folder / "rrxor")
    print(pk.probe(model, pk.rrxor(), protocol="in_sample").table["mse"])
    stream = [site for site in model.sites if "resid" in site]
    geometry = pk.probe(model, pk.rrxor(), sites=stream, protocol="in_sample").geometry
    print(
        "Published: 0.95 with beliefs, 0.31 with the next token.", geometry.loc["concat"], sep="\n"
    )
    for seed in range(3):
        print(pk.probe(model, pk.rrxor(), seed=seed), end="\n\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
