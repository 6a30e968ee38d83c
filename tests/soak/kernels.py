"""The library once for each kernel, in one process, so that their keys meet in one ledger."""

import importlib
import os
import sys
from unittest import mock

from keyengine import kernel


def load_library(kernel_name):
    """A copy of the package of its own. A kernel is chosen when the package is imported."""
    ours = [name for name in sys.modules if name.partition(".")[0] == "keyengine"]
    originals = {name: sys.modules.pop(name) for name in ours if name != "keyengine._native"}
    try:
        with mock.patch.dict(os.environ, KEYENGINE_KERNEL=kernel_name):
            library = importlib.import_module("keyengine")
        assert kernel_name == library.kernel.ACTIVE
        return library
    finally:
        sys.modules.update(originals)


def load_libraries():
    """By kernel, the fastest first."""
    return {name: load_library(name) for name in kernel.AVAILABLE}
