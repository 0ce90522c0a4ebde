"""Training and probing beside a program that keeps one core busy."""

import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext

import torch
from threadpoolctl import threadpool_limits

import probekit as pk

MESS3 = pk.mess3()
WORK = {
    "200 training steps": lambda: pk.train(pk.transformer(MESS3), MESS3, 200, progress=False),
    "A probe at length 9": lambda: pk.probe(pk.transformer(MESS3), MESS3, length=9, progress=False),
}


@contextmanager
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield
    torch.set_num_threads(before)


@contextmanager
def a_busy_program():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as program:
        try:
            yield
        finally:
            program.kill()


def seconds(work, threads, neighbour):
    times = []
    with neighbour(), threads():
        for _ in range(2):
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
    return min(times)


def main():
    print("\n| Work | Idle (s) | Busy (s) | Busy, one thread (s) | Ratio | Target |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, work in WORK.items():
        idle = seconds(work, nullcontext, nullcontext)
        busy, single = (seconds(work, t, a_busy_program) for t in (nullcontext, one_thread))
        print(f"| {name} | {idle:.1f} | {busy:.1f} | {single:.1f} | {busy / single:.2f} | 1.2 |")
