"""Recurrent models: one residual stack, and a choice of layers to fill it with."""

from probekit.models.recurrent.adapter import Recurrent, recurrent
from probekit.models.recurrent.layer import RecurrentLayer

__all__ = ["Recurrent", "RecurrentLayer", "recurrent"]
