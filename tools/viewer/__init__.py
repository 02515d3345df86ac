"""The graph viewer.

A graph or a file becomes a scene of plain vertices. These are grouped into a tree of blocks, and
Graphviz lays out each block alone. The script in assets/ only puts the layouts together.
"""

from gradir.tools.viewer.views import View, view

__all__ = ["View", "view"]
