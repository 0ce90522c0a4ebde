"""Localise, erase and steer the belief in the two released transformers of Shai et al. (2024).

    python benchmarks/reproduce/interventions.py FOLDER [--out DIR]

FOLDER holds mess3/629209600.pt and rrxor/509376000.pt, each beside its train_config.json.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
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
    parser.add_argument("--windows", type=int, nargs="*", default=[1, 3, 5])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    def report(name: str, analysis: Callable[..., pk.Result]) -> pk.Result:
        start = time.process_time()
        result = analysis(seed=arguments.seed)
        print(f"\n{name}: {time.process_time() - start:.0f} CPU seconds", result, sep="\n\n")
        if arguments.out is not None:
            result.save(arguments.out / name)
        return result

    for name, (process, file) in CHECKPOINTS.items():
        model = pk.load(arguments.folder / name / file)
        report(f"{name}-localise", partial(pk.localise, model, process))
        edit = partial(pk.intervene, model, process, trials=arguments.trials, max_rows=10_000)
        for window in arguments.windows:
            result = report(f"{name}-window-{window}", partial(edit, window=window))
            print("", as_text(result.by_prediction[COLUMNS]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
