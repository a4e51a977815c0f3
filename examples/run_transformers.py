"""Runs a GGUF in transformers, and saves its tensors for `parity audit`."""

import argparse
from pathlib import Path

import transformers

import parity

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("trace", nargs="?", help="run the tokens of this trace, in place of the prompt")
parser.add_argument("output", help="a .safetensors file")
parser.add_argument("--prompt", default="The same bits on every machine")
parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
parser.add_argument("--names", nargs="+", default="*", help="save only these modules, as in 'l_out-*' logits")
parser.add_argument("--bug", type=int, metavar="LAYER", help="make this layer's attention scale 5%% too large")
options = parser.parse_args()

model = parity.load_transformers(options.model, dtype=options.dtype)
if options.bug is not None:
    model.model.layers[options.bug].self_attn.scaling *= 1.05

if options.trace:
    with parity.capture(model, options.trace, options.output, names=options.names) as tokens:
        model(tokens)
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model.parent, gguf_file=options.model.name)
    with parity.capture(model, options.output, names=options.names):
        model.generate(**tokenizer(options.prompt, return_tensors="pt"), max_new_tokens=3, do_sample=False)
