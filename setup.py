"""Builds the compiled core: one stable-ABI binary, with no MPI headers or libraries."""

from glob import glob

from setuptools import Extension, setup

# No product is fused with a sum, so every processor rounds as NumPy does.
core = Extension(
    "middleware.binding._core",
    sources=sorted(glob("middleware/**/*.c", recursive=True)),
    depends=sorted(glob("middleware/**/*.h", recursive=True)),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-fno-plt", "-ffp-contract=off"],
    libraries=["m"],
    py_limited_api=True,
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
