"""Everything that runs graphs, and how a backend string finds it."""

from fakelowp.backends.loading import load_backend
from fakelowp.backends.protocol import Backend, Program
from fakelowp.backends.registry import Listing, list_backends, register_backend

__all__ = ["Backend", "Listing", "Program", "list_backends", "load_backend", "register_backend"]
