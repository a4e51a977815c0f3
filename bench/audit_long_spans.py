"""Audits a llama-family model in transformers from its logits alone, with and without --arithmetic.

    python bench/audit_long_spans.py MODEL TRACE

It prints each engine's error against float32 and the two exit statuses. Its own status is 1 if a sound engine is called
wrong, or if a faulty one passes.
"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from audit_faults import in_q8, loaded

from parity.jobs.audit.run import audit_run
from parity.trace.file import open_trace

ENGINES = [
    ("bfloat16", None),
    ("int8", None),
    ("float32", "GELU for SiLU in one layer"),
    ("bfloat16", "attention's scale times 0.6"),
]


def logits_of(path: Path, tokens: list[int], arithmetic: str, fault: str | None) -> np.ndarray:
    model = loaded(path, "float32" if arithmetic == "int8" else arithmetic)
    layers = model.model.layers
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            if arithmetic == "int8" and isinstance(module, torch.nn.Linear):
                undo.enter_context(module.register_forward_pre_hook(in_q8))
        if fault and fault.startswith("GELU"):
            undo.enter_context(patch.object(layers[len(layers) // 2].mlp.act_fn, "forward", torch.nn.functional.gelu))
        elif fault:
            for layer in layers:
                undo.enter_context(patch.object(layer.self_attn, "scaling", layer.self_attn.scaling * 0.6))
        return model(torch.tensor([tokens])).logits[0].float().numpy()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("trace", type=Path)
    given, failed = parser.parse_args(), False
    tokens = [token for step in open_trace(given.trace).steps for token in step.tokens]
    exact = logits_of(given.model, tokens, "float32", None)
    for arithmetic, fault in ENGINES:
        logits = logits_of(given.model, tokens, arithmetic, fault)
        errors = np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)
        with TemporaryDirectory() as folder:
            np.save(Path(folder, "logits.npy"), logits)
            audits = [audit_run(given.trace, Path(folder), given.model, arithmetic=name) for name in (None, arithmetic)]
        statuses = [audit.exit_status for audit in audits]
        failed |= (0 if fault else 1) in statuses
        print(f"{arithmetic}, {fault or 'sound'}: median {np.median(errors):.3f}, worst {errors.max():.3f}, {statuses}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
