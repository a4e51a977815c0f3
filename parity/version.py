"""The release. kernels_c/Makefile repeats it, since the C library installs without this package."""

__version__ = "0.2.0"
