"""Similarity measures, what a model's outputs identify, and what a state error costs."""

from importlib import import_module
from typing import Any

# Names load on first use, so that the measures do not import torch.
_HOMES = {
    "IGNORES": "similarity.measures",
    "cka": "similarity.measures",
    "cca": "similarity.measures",
    "gulp": "similarity.measures",
    "procrustes": "similarity.measures",
    "shape_angle": "similarity.measures",
    "svd_distance": "similarity.measures",
    "rsa": "similarity.measures",
    "predictivity": "similarity.measures",
    "llv": "similarity.identification",
    "identifiability": "similarity.identification",
    "state_cost": "similarity.state_error",
    "SwitchingHMM": "hmm_fitting.switching",
    "quotient_distance": "hmm_fitting.switching",
    "margin_bound": "hmm_fitting.switching",
    "compare_filters": "similarity.filters",
    "gap_without_cost": "similarity.filters",
    "kl_not_similarity": "similarity.permuted_classes",
}

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"probekit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'probekit.similarity' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
