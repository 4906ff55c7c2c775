"""Graphs and meshes."""

from .graph import Graph
from .hamming import HammingGraph, Hypercube
from .mesh import Mesh

__all__ = ["Graph", "HammingGraph", "Hypercube", "Mesh"]
