"""Arrays in, matplotlib axes out. Every result also draws its own figures with `.plot()`."""

from probekit.plots.beliefs import belief_graph, simplex

__all__ = ["belief_graph", "simplex"]
