"""Splits a kernel's function into host code and root loops, once, by rewriting its syntax tree."""

from .._trace.sites import Site
from .code import HostCode
from .source import Source, remember_source

__all__ = ["HostCode", "Site", "Source", "remember_source"]
