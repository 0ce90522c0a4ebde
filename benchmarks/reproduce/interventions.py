"""Localise, erase and steer the belief in the transformers of Shai et al. (2024), and in a GRU.

    python benchmarks/reproduce/interventions.py FOLDER [--out DIR] [--only NAME ...]

FOLDER holds mess3/629209600.pt and rrxor/509376000.pt, each beside its train_config.json.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import probekit as pk
from probekit.reporting.tables import as_text

CHECKPOINTS = {
    "mess3": (pk.mess3(x=0.05, alpha=0.85), "629209600.pt"),
    "rrxor": (pk.rrxor(), "509376000.pt"),
}
PARTS = ("localise", "intervene", "gru", "tic-tac-toe")
COLUMNS = [
    *("cases", "closed", "closed_low", "random_closed", "other_closed", "average_closed"),
    *("donor_closed", "replaced_closed", "mean_closed", "used"),
]
LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]


def random_game(rng: np.random.Generator) -> np.ndarray:
    """Return the squares that two random players take, until one has a line."""
    moves = rng.permutation(9)
    for played in range(5, 9):
        if any(line <= set(moves[played - 1 :: -2]) for line in LINES):
            return moves[:played]
    return moves


def fill_the_centre(seed: int) -> pk.Result:
    rng = np.random.default_rng(seed)
    games = [random_game(rng) for _ in range(5000)]
    model = pk.transformer(9, seed, n_layers=2, d_model=32, d_mlp=64, n_ctx=9)
    pk.train(model, data=games[1000:], steps=600, checkpoints=1, seed=seed)
    is_taken = [np.cumsum(game == 4) > 0 for game in games[:1000]]
    return pk.intervene(model, data=games[:1000], labels=is_taken, to=True, metric=4, seed=seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the released checkpoints")
    parser.add_argument("--out", type=Path, help="where to save a report for each")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    def report(part: str, name: str, analysis: Callable[..., pk.Result]) -> None:
        if part not in arguments.only:
            return
        start = time.process_time()
        result = analysis(seed=arguments.seed)
        print(f"\n{name}: {time.process_time() - start:.0f} CPU seconds", result, sep="\n\n")
        if getattr(result, "by_block", None) is not None:
            tables = result.by_prediction[COLUMNS], result.by_block
            print("", *map(as_text, tables), sep="\n\n", flush=True)
        if arguments.out is not None:
            result.save(arguments.out / name)

    def edit_a_gru(seed: int) -> pk.Result:
        model = pk.recurrent(pk.rrxor(), "gru", seed, d_model=32, d_state=32)
        pk.train(model, pk.rrxor(), 1500, length=10, learning_rate=0.02, checkpoints=1, seed=seed)
        return pk.intervene(model, pk.rrxor(), seed=seed)

    for name, (process, file) in CHECKPOINTS.items():
        model = pk.load(arguments.folder / name / file)
        report("localise", f"{name}-localise", partial(pk.localise, model, process))
        report("intervene", name, partial(pk.intervene, model, process, max_rows=10_000))
    report("gru", "rrxor-gru", edit_a_gru)
    report("tic-tac-toe", "tic-tac-toe", fill_the_centre)


if __name__ == "__main__":
    main()
