"""Downloads SmolLM2 and writes all or part of it as an unquantized GGUF."""

import json
from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, LlamaFileType, TokenType, get_tensor_name_map
from huggingface_hub import snapshot_download
from safetensors import deserialize

from parity.arrays import Array, as_bytes
from parity.formats import BF16

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


class SmolLM:
    def __init__(self) -> None:
        files = ["config.json", "tokenizer.json", "model.safetensors"]
        folder = Path(snapshot_download(REPOSITORY, revision=REVISION, allow_patterns=files))
        self._config = json.loads((folder / "config.json").read_bytes())
        self._tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        tensors = deserialize((folder / "model.safetensors").read_bytes())  # type: ignore[no-untyped-call]
        self._weights = {  # bfloat16 bits
            name: np.frombuffer(tensor["data"], "<u2").reshape(tensor["shape"]) for name, tensor in sorted(tensors)
        }

    def write(self, path: Path, layers: int | None = None, tokens: int | None = None) -> None:
        """Keep the first `layers` and the first `tokens`; by default, all."""
        layers, tokens = layers or self._config["num_hidden_layers"], tokens or self._config["vocab_size"]
        writer = GGUFWriter(path, "llama")
        self._add_settings(writer, layers, tokens)
        self._add_tokenizer(writer, tokens)
        names = get_tensor_name_map(MODEL_ARCH.LLAMA, layers)
        for original, bits in self._weights.items():
            name = names.get_name(original, try_suffixes=[".weight"])
            if name is None:  # in a layer that is cut
                continue
            if bits.ndim == 1:
                writer.add_tensor(name, BF16.dequantize(as_bytes(bits)))
                continue
            if name == "token_embd.weight":
                bits = bits[:tokens]
            elif name.endswith(("attn_q.weight", "attn_k.weight")):
                bits = self._pair_rows(bits)
            writer.add_tensor(name, as_bytes(bits), raw_dtype=GGMLQuantizationType.BF16)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    @property
    def _head_size(self) -> int:
        return int(self._config["hidden_size"] // self._config["num_attention_heads"])

    def _pair_rows(self, bits: Array) -> Array:
        """The original rotates the two halves of a head; llama.cpp's `llama` rotates neighbours."""
        return bits.reshape(-1, 2, self._head_size // 2, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)

    def _add_settings(self, writer: GGUFWriter, layers: int, tokens: int) -> None:
        config = self._config
        writer.add_name(f"{REPOSITORY}, {layers} layers, {tokens} tokens")
        writer.add_license("apache-2.0")
        writer.add_file_type(LlamaFileType.MOSTLY_BF16)
        writer.add_block_count(layers)
        writer.add_vocab_size(tokens)
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_rope_dimension_count(self._head_size)

    def _add_tokenizer(self, writer: GGUFWriter, tokens: int) -> None:
        """Ids follow the order of the merges, so the first tokens are a whole tokenizer of their own."""
        model = self._tokenizer["model"]
        ids: dict[str, int] = model["vocab"]
        special = {token["id"] for token in self._tokenizer["added_tokens"]}
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(ids, key=ids.__getitem__)[:tokens])
        writer.add_token_types([TokenType.CONTROL if n in special else TokenType.NORMAL for n in range(tokens)])
        writer.add_token_merges([pair for pair in model["merges"] if ids[pair.replace(" ", "")] < tokens])
        writer.add_bos_token_id(self._config["bos_token_id"])
        writer.add_eos_token_id(self._config["eos_token_id"])
        writer.add_add_bos_token(False)
