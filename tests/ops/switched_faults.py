"""Checks C functions whose first argument chooses a fault."""

import subprocess

import parity
from parity.native.compile import host_compiler


def checker(source, lines, folder):
    """Builds `source`. `lines` gives each function's section, arguments and further keys for its manifest."""
    flags = ["-O2", "-ffp-contract=off", "-shared", "-fPIC", source, "-lm"]
    subprocess.run([*host_compiler(), *flags, "-o", folder / "lib.so"], check=True)

    def report_of(function, fault, limits=""):
        section, args, keys = lines[function]
        first = "" if fault is None else f"{fault}.0, "
        (folder / "kernels.toml").write_text(f'[{section}]\n{function} = {{ args = "{first}{args}"{keys}{limits} }}')
        effort = "standard" if limits else "quick"
        return parity.check(kernels=folder / "kernels.toml", lib=folder / "lib.so", effort=effort)

    return report_of
