"""The main job, `parity check`: every kernel, in every build, on every case. It starts in run.py."""
