"""Arrays in, matplotlib axes out. Every result also draws its own figures with `.plot()`."""

from probekit.plots.beliefs import simplex, view_3d
from probekit.plots.graph import belief_graph

__all__ = ["belief_graph", "simplex", "view_3d"]
