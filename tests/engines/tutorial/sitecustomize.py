"""Lets stock LMCache's connector load in the CPU build of vLLM. keyengine's does not need this.

That connector brings numba in early, and the CPU worker's scan of all modules trips on it.
"""

from llvmlite.binding import ffi

_find = type(ffi.lib).__getattr__
type(ffi.lib).__getattr__ = lambda lib, name: {} if name == "__dict__" else _find(lib, name)
