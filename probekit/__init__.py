"""Does a sequence model hold the ideal observer's state, and how sure can you be?"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that importing probekit does not import torch.
_HOMES = {
    "ProbekitError": "errors",
    "ProbekitWarning": "errors",
    "Result": "reporting.result",
    "LinearProbe": "linear.estimators",
    "RidgeProbe": "linear.estimators",
    "Process": "processes.process",
    "HMM": "processes.hmm",
    "GeneralisedProcess": "processes.generalised",
    "bloch_walk": "processes.generalised",
    "mess3": "processes.catalogue",
    "rrxor": "processes.catalogue",
    "z1r": "processes.catalogue",
    "even": "processes.catalogue",
    "golden_mean": "processes.catalogue",
    "simple_nonunifilar": "processes.catalogue",
    "random_hmm": "processes.random",
    "belief_net_process": "processes.random",
    "group": "processes.groups",
    "mixture": "processes.compositions",
    "product": "processes.compositions",
    "load_process": "processes.files",
    "read_sequences": "processes.sequence_files",
    "Model": "models.model",
    "transformer": "models.transformer",
    "recurrent": "models.recurrent",
    "RecurrentLayer": "models.recurrent",
    "exact_tracker": "models.exact_trackers",
    "BeliefNet": "models.belief_net",
    "wrap": "models.wrapped",
    "load": "models.loading",
    "train": "training.loop",
    "fit_hmm": "filtering.fit",
    "probe": "probing.probe",
    "probe_activations": "probing.arrays",
    "probe_checkpoints": "probing.checkpoints",
    "intervene": "probing.intervene",
    "track": "tracking.track",
    "compare": "similarity.comparison",
}
_SUBPACKAGES = ("plots", "similarity")

__all__ = [*_HOMES, *_SUBPACKAGES]  # noqa: PLE0604


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"probekit.{name}")
    if name in _HOMES:
        return getattr(import_module(f"probekit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'probekit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
