"""The Belief Net paper's table (arXiv 2511.10571), and the default fit beside it.

    python benchmarks/reproduce/learning_hmms.py --text federalist.txt --checkpoint 629209600.pt

Each fit is recorded in --out as it ends, so running it again goes on where it stopped.
"""

import argparse
import json
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import probekit as pk
from probekit.files import write_file

N_STATES, LENGTH = 64, 256
SEQUENCES = {128: 4000, 32: 1000}
TRANSFORMER_STEPS = 800
PLAIN = {"split_states": False, "restarts": 1}
RECIPES = {
    "default": {},
    "belief_net": PLAIN | {"patience": 0},
    "spectral": {"method": "spectral"},
    "baum_welch_20": PLAIN | {"method": "baum_welch", "restarts": 5},
    "baum_welch_converged": PLAIN | {"method": "baum_welch", "steps": 300},
}
ON_TEXT = {"belief_net": {"steps": 4000, "learning_rate": 0.05}}


@cache
def synthetic(n_symbols, draw):
    """The process, its training sequences, and a tenth as many for validation."""
    process, n = pk.belief_net_process(n_symbols, seed=draw), SEQUENCES[n_symbols]
    parts = [process.sample(n // 10, LENGTH, seed=part).tokens for part in range(11)]
    return process, np.concatenate(parts[:10]), parts[10]


def fit_cell(recipe, n_symbols=None, draw=0, text=None):
    options = RECIPES[recipe]
    if text is None:
        process, sequences, validation = synthetic(n_symbols, draw)
        options = options | {"symbols": n_symbols, "validation": validation}
    else:
        sequences, options = text.read_text(), options | ON_TEXT.get(recipe, {})
    began = time.process_time()
    try:
        fit = pk.fit_hmm(sequences, N_STATES, **options)
    except pk.ProbekitError as error:
        return {"refused": str(error)}
    cell = {"loss": fit.loss, "cpu_seconds": time.process_time() - began}
    cell |= {"restarts": fit.restart_losses, "negative_share": fit.negative_share, **fit.baselines}
    if recipe.startswith("baum_welch"):
        cell |= {"iterations": len(fit.curve), "last_gain": -fit.curve["training"].diff().iloc[-1]}
    if text is None:
        match = fit.against(process)
        cell |= {"true": match.losses["known"], "excess": match.excess_loss}
    return cell


def transformer_cell(n_symbols=None, text=None):
    if text is None:
        process, training, validation = synthetic(n_symbols, 0)
    else:  # a one-state fit gives the same chunks and the same split as the other rows
        fit = pk.fit_hmm(text.read_text(), 1, method="baum_welch", steps=1, **PLAIN)
        process, training, validation = fit.process, fit.training, fit.validation
    model = pk.transformer(
        process, n_layers=1, d_model=64, n_heads=4, d_head=16, d_mlp=256, n_ctx=LENGTH
    )
    began = time.process_time()
    pk.train(
        model, process, TRANSFORMER_STEPS,
        length=LENGTH - 1, data=training, batch_size=10, learning_rate=0.01, checkpoints=0,
    )  # fmt: skip
    surprisals = []
    for tokens in validation:
        log_probs = model.logits(tokens[:-1])[0].log_softmax(-1).numpy()
        surprisals.append(-log_probs[np.arange(len(tokens) - 1), tokens[1:]])
    cell = {"loss": float(np.concatenate(surprisals).mean())}
    if text is None:
        cell["excess"] = cell["loss"] + process.log_prob(validation)[:, 1:].mean()
    return cell | {"cpu_seconds": time.process_time() - began}


def mess3_cell(checkpoint):
    process = pk.mess3()
    fit = pk.fit_hmm(process.sample(10_000, 10, seed=0).tokens, 3)
    fresh = process.sample(20_000, 10, seed=1)
    ratio = fresh.next_token / fit.process.next_token(fresh.tokens)
    model = pk.load(checkpoint)
    return {
        "kl": float((fresh.next_token * np.log(ratio)).sum(axis=-1).mean()),
        "r2_learned": pk.probe(model, fit.process).table["r2"].to_dict(),
        "r2_true": pk.probe(model, process).table["r2"].to_dict(),
    }


def cells(text, checkpoint):
    """The name of each measurement, its function and its arguments."""
    columns = {f"{n} symbols": {"n_symbols": n} for n in SEQUENCES}
    columns |= {"text": {"text": text}} if text else {}
    for recipe in RECIPES:
        for column, data in columns.items():
            yield f"{recipe}/{column}", fit_cell, {"recipe": recipe, **data}
            for draw in (1, 2) if recipe == "default" and column != "text" else ():
                name = f"{recipe}, draw {draw}/{column}"
                yield name, fit_cell, {"recipe": recipe, "draw": draw, **data}
    for column, data in columns.items():
        yield f"transformer/{column}", transformer_cell, data
    if checkpoint:
        yield "mess3", mess3_cell, {"checkpoint": checkpoint}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="the Federalist Papers, as one text file")
    parser.add_argument("--checkpoint", type=Path, help="the Mess3 transformer of Shai et al.")
    parser.add_argument("--out", type=Path, default=Path("runs/learning-hmms.json"))
    parser.add_argument("--only", default="", help="measure only the cells whose name holds this")
    options = parser.parse_args()

    done = json.loads(options.out.read_text()) if options.out.exists() else {}
    for name, measure, arguments in cells(options.text, options.checkpoint):
        if name not in done and options.only in name:
            done[name] = measure(**arguments)
            write_file(options.out, json.dumps(done, indent=1))
            print(name, done[name], flush=True)
    table = pd.DataFrame({tuple(n.split("/")): cell for n, cell in done.items() if "/" in n}).T
    print(table.reindex(columns=["loss", "excess", "cpu_seconds"]).astype(float).round(3))
    if "mess3" in done:
        print(json.dumps(done["mess3"], indent=1))


if __name__ == "__main__":
    main()
