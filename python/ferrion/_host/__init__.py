"""Splits a kernel's function into host code and root loops, once, by rewriting its syntax tree."""

from .._trace.sites import Site
from .discovery import Discovery
from .program import Program
from .source import Source, remember_source

__all__ = ["Discovery", "Program", "Site", "Source", "remember_source"]
