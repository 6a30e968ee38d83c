"""Builds the C extension. It is optional: without a compiler the package is pure Python."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "keyengine._native",
            sources=sorted(glob("keyengine/csrc/*.c")),
            depends=sorted(glob("keyengine/csrc/*.h")),
            extra_compile_args=["-O3"],
            optional=True,
        )
    ]
)
