"""Graphs, meshes, and spaces that are known through their Laplacians."""

from .edges import GraphEdges
from .eigen_space import EigenSpace
from .graph import Graph
from .hamming import HammingGraph, Hypercube
from .mesh import Mesh
from .operator_space import OperatorSpace
from .surface import MeshSurface
from .tanimoto import Tanimoto

__all__ = [
    "EigenSpace",
    "Graph",
    "GraphEdges",
    "HammingGraph",
    "Hypercube",
    "Mesh",
    "MeshSurface",
    "OperatorSpace",
    "Tanimoto",
]
