"""A committed file's probe of libm lacks the functions that ops have come to need since it was recorded."""

from parity.native.libm import probe_libm


def host_has_libm(recorded):
    return recorded.items() <= probe_libm().items()
