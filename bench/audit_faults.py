"""Audits a llama-family model in transformers: correct, and with seven faults, each in a layer of its own.

    python bench/audit_faults.py MODEL TRACE FOLDER

Each engine runs in float32, in bfloat16 and with Q8_0 activations, and is audited with every tensor saved and with only
each layer's output and the logits. The arrays go into FOLDER, and those that are already there are used again. The exit
status is 1 for a correct engine that does not pass, for a false alarm, or for a fault that is neither placed in its
layer and op nor declared as unseen.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import parity
from parity.jobs.audit.run import audit_run

ARITHMETICS = ("float32", "bfloat16", "q8")
SAVED = {"all": "*", "l_out": ["l_out-*", "logits"]}
ATTENTION = ("SOFT_MAX", "FLASH_ATTN_EXT")
# With the ops that may be named. Eps is in layer 0, since later inputs are so large that it no longer matters.
FAULTS = {
    "eps": ("RMS_NORM",),
    "pairing": ("ROPE",),
    "grouping": ("MUL_MAT", "FLASH_ATTN_EXT"),
    "mask": ATTENTION,
    "tail": ("MUL_MAT",),
    "gelu": ("SWIGLU",),
    "scale": ATTENTION,
}
LAYERS = {fault: 3 * index for index, fault in enumerate(FAULTS)}


@cache
def loaded(path: Path, dtype: str):
    if dtype != "float32":
        import copy

        import torch

        model = copy.deepcopy(loaded(path, "float32"))
        for weight in model.parameters():  # and not the buffers: rope's frequencies stay float32
            weight.data = weight.data.to(getattr(torch, dtype))
        return model
    return parity.load_transformers(path, dtype=dtype, attn_implementation="eager")


def in_q8(_module, inputs):
    blocks = inputs[0].unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).nan_to_num().round() * step.half()).flatten(-2)


def plant(model, undo: ExitStack) -> None:
    import torch
    from transformers.models.llama import modeling_llama as llama

    layer = {fault: model.model.layers[index] for fault, index in LAYERS.items()}
    running = []
    for fault, it in layer.items():
        undo.enter_context(it.register_forward_pre_hook(lambda *_, fault=fault: running.append(fault)))
        undo.enter_context(it.register_forward_hook(lambda *_: running.clear()))

    def in_its_layer(fault, name, faulty):
        right = getattr(llama, name)

        def chosen(*args, **kwargs):
            return faulty(right, *args, **kwargs) if fault in running else right(*args, **kwargs)

        undo.enter_context(patch.object(llama, name, chosen))

    def other_pairs(rope, q, k, *rest):
        order = torch.arange(q.shape[-1]).view(2, -1).T.flatten()
        return tuple(it[..., order.argsort()] for it in rope(q[..., order], k[..., order], *rest))

    def leaking(attend, module, q, k, v, _mask, **rest):
        mask = torch.full((q.shape[2], k.shape[2]), -torch.inf, dtype=q.dtype).triu(2)
        return attend(module, q, k, v, mask[None, None], **rest)

    def without_tail(down, x):
        return down(x * (torch.arange(x.shape[-1]) < x.shape[-1] - 32))

    in_its_layer("pairing", "apply_rotary_pos_emb", other_pairs)
    in_its_layer("grouping", "repeat_kv", lambda _, x, times: x.repeat(1, times, 1, 1))
    in_its_layer("mask", "eager_attention_forward", leaking)
    down, attention = layer["tail"].mlp.down_proj, layer["scale"].self_attn
    undo.enter_context(patch.object(layer["eps"].input_layernorm, "variance_epsilon", 1e-6))
    undo.enter_context(patch.object(down, "forward", partial(without_tail, down.forward)))
    undo.enter_context(patch.object(layer["gelu"].mlp.act_fn, "forward", torch.nn.functional.gelu))
    undo.enter_context(patch.object(attention, "scaling", attention.scaling * 1.05))


def save(given, arithmetic: str, is_faulty: bool, names: str | list[str], output: Path) -> None:
    model = loaded(given.model, "float32" if arithmetic == "q8" else arithmetic)
    with ExitStack() as undo:
        if is_faulty:
            plant(model, undo)
        tokens = undo.enter_context(parity.capture(model, given.trace, output, names=names))
        for module in model.modules():  # after capture's own hooks, which save the inputs as they come
            if arithmetic == "q8" and hasattr(module, "in_features"):
                undo.enter_context(module.register_forward_pre_hook(in_q8))
        model(tokens)


def outcome(audit, fault: str) -> str:
    in_layer = [it for it in audit.nodes if it.layer == LAYERS[fault]]
    if wrong := next((it.at_fault() for it in in_layer if it.verdict == "wrong"), None):
        return "placed" if wrong.cause and wrong.op in FAULTS[fault] else "MISPLACED"
    size = {"eps": 0.9, "scale": 0.05}.get(fault, 0)
    shares = [it.share for node in in_layer for it in node.unseen if it.setting == fault]
    return "unseen" if shares and (shares[0] is None or shares[0] > size) else "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "trace", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", default="", help="only the runs with this in their name")
    parser.add_argument("--no-audit", action="store_true", help="only save the arrays")
    given, failed = parser.parse_args(), False
    given.folder.mkdir(parents=True, exist_ok=True)
    runs = [(kind, saved, it) for kind in ("faulty", "correct") for saved in SAVED for it in ARITHMETICS]
    for kind, saved, arithmetic in runs:
        arrays = given.folder / f"{kind}-{saved}-{arithmetic}.safetensors"
        if given.only not in arrays.stem:
            continue
        if not arrays.exists():
            save(given, arithmetic, kind == "faulty", SAVED[saved], arrays)
        if given.no_audit:
            continue
        before = time.process_time()
        audit = audit_run(given.trace, arrays, given.model)
        outcomes = {fault: outcome(audit, fault) for fault in FAULTS} if kind == "faulty" else {}
        alarms = [it.label for it in audit.having("wrong") if not outcomes or it.layer not in LAYERS.values()]
        failed |= (
            bool(alarms)
            or (kind == "correct" and audit.exit_status != 0)
            or any(it.isupper() for it in outcomes.values())
        )
        told = "".join(f"  {fault} {it}" for fault, it in outcomes.items())
        print(f"{arrays.stem:<24}{time.process_time() - before:>5.1f} s  false alarms: {alarms}{told}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
