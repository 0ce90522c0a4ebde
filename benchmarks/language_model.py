"""The CPU time and memory of each analysis on distilgpt2, beside a peer's or a release's.

    python -m benchmarks.language_model [JOB ...] [--words FILE.conllu] [--release CHECKOUT]

Each job runs in a process of its own, on one thread. CHECKOUT holds the code of commit 71aae1b,
which then also runs those of the jobs that it can.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import probekit as pk

NAME = "distilbert/distilgpt2"
ANALYSES = ("probe", "spectrum", "localise", "intervene")
SMALL = {"length": 64, "max_rows": 1280, "untrained_draws": 2}
FEW_TRIALS = {"site": "blocks.2.hook_resid_post", "trials": 20, **SMALL}
TAGGED_WORDS = 2500


def on_mess3(analysis, words, **options):
    model = pk.load(NAME, token_ids=[" A", " B", " C"])
    return partial(getattr(pk, analysis), model, pk.mess3(), **options)


def on_sentences(analysis, words):
    texts, tags = (column[:200] for column in pk.read_texts(words, "upos"))
    labels = {} if analysis == "spectrum" else {"labels": tags}
    return partial(getattr(pk, analysis), pk.load(f"hf://{NAME}"), texts=texts, **labels)


def first_words(path):
    texts, tags = pk.read_texts(path, "upos")
    count = np.searchsorted(np.cumsum(list(map(len, texts))), TAGGED_WORDS)
    return texts[:count], tags[:count]


def tags(words):
    texts, labels = first_words(words)
    return partial(pk.probe, pk.load(f"hf://{NAME}"), texts=texts, labels=labels)


def tags_by_hand(words):
    """Read each word's last token, and cross-validate scikit-learn's regression at each block."""
    import torch
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from transformers import AutoModel, AutoTokenizer

    texts, labels = first_words(words)
    tokenizer = AutoTokenizer.from_pretrained(NAME, add_prefix_space=True)
    network = AutoModel.from_pretrained(NAME).eval()

    @torch.no_grad()
    def at_words(text):
        ids = tokenizer(list(text), is_split_into_words=True, return_tensors="pt")
        last = list({word: index for index, word in enumerate(ids.word_ids())}.values())
        return torch.cat(network(**ids, output_hidden_states=True).hidden_states[1:])[:, last]

    def run():
        sites = torch.cat(list(map(at_words, texts)), dim=1).numpy()
        groups = np.repeat(np.arange(len(texts)), list(map(len, texts)))
        readout = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        score = partial(cross_val_score, readout, groups=groups, cv=GroupKFold())
        return [score(x, np.concatenate(labels)).mean() for x in sites]

    return run


IN_THE_RELEASE = {
    "intervene-20-trials": partial(on_mess3, "intervene", **FEW_TRIALS),
    "localise-160-tokens": partial(on_mess3, "localise", **SMALL | {"length": 16, "max_rows": 160}),
}
JOBS = {
    **{f"{analysis}-mess3": partial(on_mess3, analysis) for analysis in ANALYSES},
    **{f"{analysis}-sentences": partial(on_sentences, analysis) for analysis in ANALYSES},
    "tags": tags,
    "tags-by-hand": tags_by_hand,
    "intervene-20-random": partial(on_mess3, "intervene", random_edits=20, **FEW_TRIALS),
    **IN_THE_RELEASE,
}


def resident_mb(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure(job, words):
    """Print a job's CPU seconds, and the memory that it adds to the model's (on Linux)."""
    run = JOBS[job](words)
    before, began = resident_mb("VmRSS"), time.process_time()
    result = run()
    seconds, memory = time.process_time() - began, resident_mb("VmHWM") - before
    print(result, file=sys.stderr)
    print(f"{seconds:.0f} | {memory:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--words", default="", help="a CoNLL-U file, for the jobs on text")
    parser.add_argument("--release", type=Path, help="a checkout to compare with")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        return measure(*arguments.jobs, arguments.words)
    print("| Job | Code | CPU s | Memory added (MB) |\n|---|---|--:|--:|")
    for job in arguments.jobs:
        versions = {"This version": Path(__file__).parents[1]}
        if arguments.release and job in IN_THE_RELEASE:
            versions["The release"] = arguments.release
        for name, code in versions.items():
            command = [sys.executable, __file__, job, "--here", f"--words={arguments.words}"]
            settings = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
            figures = subprocess.check_output(command, env=settings, text=True).strip()
            print(f"| {job} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
