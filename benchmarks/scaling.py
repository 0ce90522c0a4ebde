"""The time and memory of large probes. Each runs in a process of its own."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import probekit as pk

MESS3 = pk.mess3()


def of_a_transformer(process, max_rows, **sizes):
    model = pk.transformer(process, **sizes)
    return partial(pk.probe, model, process, max_rows=max_rows, length=model.context)


def of_arrays(n_rows, n_sites):
    from benchmarks.contests import stored_activations

    batch, (model, *untrained) = stored_activations(n_rows, 128, n_sites, length=40)
    arguments = model, batch.tokens, MESS3
    return partial(pk.probe_activations, *arguments, untrained=untrained, concat=False)


def of_a_gru(length=100, n_symbols=50, n_labels=None):
    """200 sequences, of which every position is a row."""
    process = pk.random_hmm(4, n_symbols)
    tokens, model = process.sample(200, length).tokens, pk.recurrent(process, "gru", d_model=64)
    options = {"data": tokens, "length": length, "max_rows": tokens.size}
    if n_labels is None:
        return partial(pk.probe, model, process, **options)
    codes = np.random.default_rng(0).normal(size=(n_labels, n_symbols))
    labels = {f"label{i}": np.roll(code[tokens], 1, axis=1) for i, code in enumerate(codes)}
    return partial(pk.probe, model, labels=labels, **options)


def of_late_positions():
    """Score the last 200 positions of sequences of 8,000 tokens."""
    model = pk.transformer(MESS3, n_ctx=8000, n_layers=2)
    tokens = MESS3.sample(12, 8000).tokens
    mask = np.broadcast_to(np.arange(8000) >= 7800, tokens.shape)
    return partial(pk.probe, model, MESS3, data=tokens, mask=mask, length=8000)


def of_many_symbols():
    return of_a_transformer(pk.random_hmm(8, 1000), 2000, n_ctx=20, n_layers=2)


def of_a_long_text():
    model, folder = pk.transformer(MESS3, n_layers=2), tempfile.TemporaryDirectory()
    line = (MESS3.sample(1, 500_000).tokens[0] + ord("0")).astype(np.uint8).tobytes()
    Path(folder.name, "text.txt").write_bytes(b"\n".join([line] * 99))

    def read_and_probe():
        data = pk.read_sequences(Path(folder.name, "text.txt"), symbols=MESS3.symbols)
        return pk.probe(model, MESS3, data=data, max_rows=5000)

    return read_and_probe


def of_many_sites():
    sizes = {"n_layers": 24, "d_model": 2048, "n_heads": 1, "attn_only": True}
    return partial(of_a_transformer(MESS3, 500, n_ctx=20, **sizes), max_memory_gb=0.1)


def of_gpt2():
    model = pk.load("openai-community/gpt2", token_ids=[" A", " B", " C"])
    return partial(pk.probe, model, MESS3, length=50, max_rows=4400)


def measure(prepare):
    """Rows, seconds, and the process's peak resident memory in MB (on Linux)."""
    probe = prepare()
    began = time.perf_counter()
    rows = probe().settings["rows"]
    seconds = time.perf_counter() - began
    # getrusage would report the parent's peak, which a child inherits.
    status = Path("/proc/self/status").read_text()
    return rows, seconds, int(status.split("VmHWM:")[1].split()[0]) / 1024


def table(cases):
    print("\n| Probe | Rows | Seconds | Peak memory (MB) |\n|---|--:|--:|--:|")
    for name, prepare in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows, seconds, memory = pool.submit(measure, prepare).result()
        print(f"| {name} | {rows:,} | {seconds:.1f} | {memory:,.0f} |", flush=True)


def growth():
    table(
        {
            "Arrays, 2 sites of 128": partial(of_arrays, 10_000, 2),
            "Ten times the rows": partial(of_arrays, 100_000, 2),
            "Ten times the sites": partial(of_arrays, 10_000, 20),
            "A GRU, 200 sequences of 100 tokens, 50 symbols": of_a_gru,
            "Ten times the length": partial(of_a_gru, length=1000),
            "Ten times the symbols": partial(of_a_gru, n_symbols=500),
            "The GRU with 12 labels": partial(of_a_gru, n_labels=12),
            "Ten times the labels": partial(of_a_gru, n_labels=120),
        }
    )


def large_inputs():
    table(
        {
            "1,000 symbols": of_many_symbols,
            "The last 200 of 8,000 tokens": of_late_positions,
            "50 MB of text, read and probed": of_a_long_text,
            "24 sites of width 2,048, in 0.1 GB": of_many_sites,
        }
    )


def gpt2():
    table({"All 12 blocks of GPT-2": of_gpt2})
