"""Splits a kernel's function into host code and root loops, once, by rewriting its syntax tree."""

from .discovery import Discovery
from .program import Program
from .._trace.sites import Site
from .source import Source, remember_source

__all__ = ["Discovery", "Program", "Site", "Source", "remember_source"]
