import os
import subprocess
import sys
from pathlib import Path

import probekit

# With this one locator and no folder named for it, numba has nowhere to keep a cache.
NO_CACHE = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
SCRIPT = """
import numpy as np
import probekit as pk
from probekit.processes import kernels

pk.mess3(), pk.fit_hmm
assert kernels.fading_sequences.stats.cache_path is None
assert kernels.fading_sequences(np.full((1, 2, 1), 0.1), 0.5).tolist() == [0]
"""


def test_compiled_loops_run_where_no_cache_can_be_written():
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | NO_CACHE, check=True)


def test_every_loop_is_compiled_that_way():
    sources = Path(probekit.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "njit" in path.read_text("utf-8")] == ["compiling.py"]
