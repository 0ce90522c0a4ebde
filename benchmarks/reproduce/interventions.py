"""Erase and steer the belief in the two released transformers of Shai et al. (2024).

    python benchmarks/reproduce/interventions.py FOLDER [--out DIR]

FOLDER holds mess3/629209600.pt and rrxor/509376000.pt, each beside its train_config.json.
"""

import argparse
from pathlib import Path

import probekit as pk
from probekit.reporting.tables import as_text

CHECKPOINTS = {
    "mess3": (pk.mess3(x=0.05, alpha=0.85), "629209600.pt"),
    "rrxor": (pk.rrxor(), "509376000.pt"),
}
COLUMNS = [
    *("cases", "closed", "closed_low", "closed_high", "random_closed", "distance_closed"),
    *("kl", "erased_kl", "random_subspace_kl", "equal_norm_kl"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the released checkpoints")
    parser.add_argument("--out", type=Path, help="where to save a report for each")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name, (process, file) in CHECKPOINTS.items():
        model = pk.load(arguments.folder / name / file)
        result = pk.intervene(
            model, process, trials=arguments.trials, max_rows=10_000, seed=arguments.seed
        )
        print(result, as_text(result.by_prediction[COLUMNS]), "", sep="\n\n", flush=True)
        if arguments.out is not None:
            result.save(arguments.out / name)


if __name__ == "__main__":
    main()
