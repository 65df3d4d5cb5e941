"""Builds the C kernel. Where that fails, the install goes on, and the torch kernel serves."""

import os
import sysconfig

from setuptools import Extension, setup

# The second flag honours `#pragma omp simd`, and links nothing.
FLAGS = [] if os.name == "nt" else ["-O3", "-fopenmp-simd", "-fno-trapping-math"]
KERNEL = Extension(
    "nbmonitor.stats._kernel",
    sources=["nbmonitor/stats/kernel.c"],
    depends=["nbmonitor/stats/kernel_loops.h"],
    extra_compile_args=FLAGS,
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    # A free-threaded Python has no stable ABI.
    setup()
else:
    setup(ext_modules=[KERNEL], options={"bdist_wheel": {"py_limited_api": "cp310"}})
