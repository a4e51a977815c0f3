"""Recomputes the dequantization study's three predictions from its raw samples, with the standard library alone.

    python bench/dequant_verdicts.py samples.json

Exits 0 if all three held, and 1 if not.
"""

import json
import sys
import tomllib
from pathlib import Path
from statistics import geometric_mean, median


def main(samples: str) -> int:
    predicted = tomllib.loads(Path(__file__).with_name("dequant_predictions.toml").read_text())
    sizes = json.loads(Path(samples).read_text())["sizes"]
    if [size["shape"] for size in sizes] != predicted["shapes"]:
        sys.exit(f"The predictions are about {', '.join(predicted['shapes'])}; these samples are not.")
    speedups = []
    for size in sizes:
        seconds = {side: median(values) for side, values in size["cpu_seconds"].items()}
        speedups.append(seconds["scalar"] / seconds["vector"])
        rates = ", ".join(f"{side} {size['weights'] / time / 1e9:.2f}" for side, time in seconds.items())
        print(f"{size['shape']}: {speedups[-1]:.2f}x scalar; G weights/s: {rates}")
    differing = sum(len(set(size["output_sha256"].values())) != 1 for size in sizes)
    mean = geometric_mean(speedups)
    deviation = max(abs(speedup / mean - 1) for speedup in speedups)
    verdicts = {
        f"over {predicted['least_speedup']}x scalar (least: {min(speedups):.2f}x)": (
            min(speedups) > predicted["least_speedup"]
        ),
        f"no difference between {', '.join(sizes[0]['output_sha256'])} (sizes that differ: {differing})": (
            differing == predicted["sizes_that_differ"]
        ),
        f"all within {predicted['largest_deviation']:.0%} of their mean (within {deviation:.0%} of {mean:.2f}x)": (
            deviation <= predicted["largest_deviation"]
        ),
    }
    for claim, held in verdicts.items():
        print("held  " if held else "failed", claim)
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
