"""The public library: a folder of definitions, and the verbs on it."""

from tapwell.project.marks import State
from tapwell.project.project import Project
from tapwell.project.trials import Preview

__all__ = ["Preview", "Project", "State"]
