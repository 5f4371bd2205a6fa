"""Splits a kernel's function into host code and root loops, once, by rewriting its syntax tree."""

from .._trace.sites import Site
from .code import HostCode
from .source import Source, remember_source

Program = HostCode
__all__ = ["HostCode", "Program", "Site", "Source", "remember_source"]
