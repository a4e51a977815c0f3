"""Measures the CPU time and memory of `parity verify`, on Linux.

    python bench/verify_cost.py MODEL.gguf CHECKPOINT_FOLDER [OPTION ...]

The targets are 60 CPU seconds, which is meant for SmolLM2-135M, and the checkpoint's size plus 2 GB of memory. The exit
status is 1 if the run misses one. Both figures include the workers. Memory is sampled 10 times a second, and the target
is for that which the processes own. The second figure adds the mapped files, whose pages the system drops for room.
"""

import re
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

TARGET_SECONDS = 60
SPARE_BYTES = 2e9


def memory_of(process: str) -> tuple[int, int]:
    """The bytes that a process and its descendants own, and all their resident bytes."""
    own = resident = 0
    with suppress(OSError):  # it has just ended
        kilobytes = dict(re.findall(r"(Rss\w+):\s+(\d+)", Path(f"/proc/{process}/status").read_text()))
        resident = 1024 * sum(map(int, kilobytes.values()))
        own = resident - 1024 * int(kilobytes.get("RssFile", 0))
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            for child_own, child_resident in map(memory_of, children.read_text().split()):
                own, resident = own + child_own, resident + child_resident
    return own, resident


def main(model: str, checkpoint: str, *options: str) -> int:
    samples = []
    with subprocess.Popen([sys.executable, "-m", "parity", "verify", model, checkpoint, *options]) as verify:
        while verify.poll() is None:
            samples.append(memory_of(str(verify.pid)))
            time.sleep(0.1)
    if verify.returncode not in (0, 1):
        return verify.returncode
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, (own, resident) = usage.ru_utime + usage.ru_stime, map(max, zip(*samples, strict=True))
    allowed = sum(file.stat().st_size for file in Path(checkpoint).glob("*.safetensors")) + SPARE_BYTES
    print(f"{seconds:.1f} CPU seconds, of {TARGET_SECONDS}")
    print(f"{own / 1e9:.2f} GB, of {allowed / 1e9:.2f}; {resident / 1e9:.2f} GB with the mapped files")
    return int(seconds > TARGET_SECONDS or own > allowed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
