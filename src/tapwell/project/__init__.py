"""The public library: a folder of definitions, and the verbs on it."""

from tapwell.project.project import Project
from tapwell.runs.preview import Preview

__all__ = ["Preview", "Project"]
