"""Builds the compiled core: one stable-ABI binary, with no MPI headers or libraries."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# Free-threaded Python has no stable ABI, so it gets a binary of its own.
stable = not sysconfig.get_config_var("Py_GIL_DISABLED")

# No product is fused with a sum, so every processor rounds as NumPy does.
core = Extension(
    "middleware.binding._core",
    sources=sorted(glob("middleware/**/*.c", recursive=True)),
    depends=sorted(glob("middleware/**/*.h", recursive=True)),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if stable else [],
    extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-fno-plt", "-ffp-contract=off"],
    libraries=["m"],
    py_limited_api=stable,
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable else {})
