"""Turns a task's Docker configuration into the description of a cell."""

from stockade.inputs.compose.builds import ImageBuild
from stockade.inputs.compose.images import stock
from stockade.inputs.compose.project import Project, load

__all__ = ["ImageBuild", "Project", "load", "stock"]
