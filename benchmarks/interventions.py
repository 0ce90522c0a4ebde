"""The CPU time and memory of `intervene` on distilgpt2, beside a release's on the same job.

    python -m benchmarks.interventions [JOB ...] [--release CHECKOUT] [--words FILE.conllu]

Each job runs in a process of its own, on one thread. CHECKOUT holds the code of commit 71aae1b.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import probekit as pk

NAME = "distilbert/distilgpt2"
COMMON = {"trials": 20, "length": 64, "max_rows": 1280, "untrained_draws": 2}
JOBS = {
    "common": "Mess3 at length 64, one block, 20 trials",
    "common-20": "The same, with 20 random edits of each kind",
    "mess3": "Mess3, every default",
    "sentences": "Parts of speech in 200 sentences, every default",
}


def prepared(job, words):
    if job == "sentences":
        texts, tags = (column[:200] for column in tagged_words(words))
        return partial(pk.intervene, pk.load(NAME), texts=texts, labels=tags)
    edit = partial(pk.intervene, pk.load(NAME, token_ids=[" A", " B", " C"]), pk.mess3())
    if job == "mess3":
        return edit
    more = {"random_edits": 20} if job == "common-20" else {}
    return partial(edit, "blocks.2.hook_resid_post", **COMMON, **more)


def tagged_words(path):
    """Return each sentence's words, and their universal tags."""
    blocks = Path(path).read_text("utf-8").strip().split("\n\n")
    lines = [[line.split("\t") for line in block.splitlines()] for block in blocks]
    sentences = [[cells for cells in block if cells[0].isdigit()] for block in lines]
    return ([[cells[column] for cells in words] for words in sentences] for column in (1, 3))


def resident_mb(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure(job, words):
    """Print a job's CPU seconds, those without its probe, and the memory it adds (on Linux)."""
    run, probing = prepared(job, words), []
    analysis = sys.modules[pk.intervene.__module__]
    evaluate = analysis.evaluate

    def timed(*arguments):
        began = time.process_time()
        found = evaluate(*arguments)
        probing.append(time.process_time() - began)
        return found

    analysis.evaluate = timed
    before, began = resident_mb("VmRSS"), time.process_time()
    result = run(progress=False)
    seconds, memory = time.process_time() - began, resident_mb("VmHWM") - before
    print(result, file=sys.stderr)
    print(f"{seconds:.0f} | {seconds - sum(probing):.0f} | {memory:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=["common", "common-20"], help=", ".join(JOBS))
    parser.add_argument("--release", type=Path, help="also run the job 'common' with this code")
    parser.add_argument("--words", default="", help="a CoNLL-U file, for the job 'sentences'")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        return measure(*arguments.jobs, arguments.words)
    runs = [(job, "This version", Path(__file__).parents[1]) for job in arguments.jobs]
    runs += [("common", "The release", arguments.release)] if arguments.release else []
    print("| Job | Code | CPU s | Without the probe | Memory added (MB) |\n|---|---|--:|--:|--:|")
    for job, name, code in runs:
        command = [sys.executable, __file__, job, "--here", f"--words={arguments.words}"]
        settings = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
        figures = subprocess.check_output(command, env=settings, text=True).strip()
        print(f"| {JOBS[job]} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
