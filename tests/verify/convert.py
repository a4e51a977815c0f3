"""`python convert.py SOURCE CHECKPOINT...` has llama.cpp's converter write each CHECKPOINT.gguf, in float32.

It is a process of its own, since the converter needs its own release of the gguf package.
"""

import logging
import sys
from importlib import import_module
from pathlib import Path


def main(source: str, *checkpoints: str) -> None:
    sys.path[:0] = source, f"{source}/gguf-py"
    converter = import_module("convert_hf_to_gguf")
    text_model = import_module("conversion.base").TextModel
    # The converter knows a tokenizer by a hash of its tokens, or assumes the one that the real model has.
    text_model.get_vocab_base_pre = lambda *_: "gpt-2"
    class_of = converter.get_model_class

    def with_our_tokenizer(*arguments, **options):
        model_class = class_of(*arguments, **options)
        model_class.set_vocab = text_model._set_vocab_gpt2
        return model_class

    converter.get_model_class = with_our_tokenizer
    logging.basicConfig(level=logging.ERROR)
    for checkpoint in checkpoints:
        sys.argv[1:] = checkpoint, "--outtype", "f32", "--model-name", "tiny", "--outfile", f"{checkpoint}.gguf"
        try:
            converter.main()
        except Exception:
            logging.exception("cannot convert %s", checkpoint)
            Path(f"{checkpoint}.gguf").unlink(missing_ok=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
