"""The table of docs/extraction.md, with the time that each extraction takes.

python -m benchmarks.reproduce.extraction [FOLDER], where FOLDER holds the checkpoints of Shai et
al. (2024) in mess3/ and rrxor/.
"""

import sys
import time
from pathlib import Path

import probekit as pk


def show(name, model, process=None, **options):
    start = time.perf_counter()
    result = pk.extract(model, process, progress=False, **options)
    print(f"{name}, in {time.perf_counter() - start:.1f} s\n{result.summary}\n")
    return result


def main():
    if len(sys.argv) > 1:
        mess3, rrxor = (pk.load(Path(sys.argv[1]) / name) for name in ("mess3", "rrxor"))
        show("Mess3 transformer", mess3, pk.mess3())
        print(show("Its parameters", mess3, family="mess3").parameters, end="\n\n")
        show("RRXOR transformer", rrxor, pk.rrxor())
    show("Untrained transformer", pk.transformer(pk.mess3()))
    show("Untrained GRU", pk.recurrent(pk.mess3(), "gru"), length=10)
    symbols = {"token_ids": [" A", " B", " C"], "bos": "<|endoftext|>"}
    show("distilgpt2", pk.load("distilbert/distilgpt2", **symbols))


if __name__ == "__main__":
    main()
