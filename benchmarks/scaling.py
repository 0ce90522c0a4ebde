"""How the probe's time and memory grow. Each size runs in a process of its own."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import probekit as pk


def measure(process, max_rows, **sizes):
    """Rows, seconds, and the process's peak resident memory in MB (on Linux)."""
    model = pk.transformer(process, **sizes)
    began = time.perf_counter()
    rows = pk.probe(model, process, max_rows=max_rows, length=model.context).settings["rows"]
    seconds = time.perf_counter() - began
    # getrusage would report the parent's peak, which a child inherits.
    status = Path("/proc/self/status").read_text()
    return rows, seconds, int(status.split("VmHWM:")[1].split()[0]) / 1024


def apart(*arguments, **sizes):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments, **sizes).result()


def main():
    sizes = (40_000, 470_000)  # repeats are merged, which leaves about ten times the rows
    small, large = (apart(pk.mess3(), rows, n_ctx=32, n_heads=1) for rows in sizes)
    many = apart(pk.random_hmm(64, 128), 100_000, n_ctx=256)
    print("\n| Probe | Rows | Seconds | Peak memory (MB) |\n|---|--:|--:|--:|")
    for name, (rows, seconds, memory) in {
        "Mess3, length 32": small,
        "Mess3, ten times the rows": large,
        "64 states, 128 symbols, length 256": many,
    }.items():
        print(f"| {name} | {rows:,} | {seconds:.1f} | {memory:,.0f} |")
    print(
        f"\n{large[0] / small[0]:.1f}x the rows take {large[1] / small[1]:.1f}x the time "
        f"(target 12x) and {large[2] / small[2]:.2f}x the memory (target 1.3x)."
    )
