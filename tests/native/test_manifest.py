"""A mistake in a manifest gets a message that names it. Nothing but ParityError comes out of the parser."""

import random
import re
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from parity.errors import ParityError
from parity.ops import OPS
from parity.subjects.kernel import roles_of
from parity.subjects.manifest import OUR_MANIFEST, TOP_KEYS, keys_of, parse_manifest, read_manifest

CONVENTIONS = Path(__file__).with_name("conventions.toml")
OTHERS = Path(__file__).parents[1] / "manifests" / "library.toml"
REFERENCE = Path(__file__).parents[2] / "docs" / "manifest.md"
MATMUL_KEYS, MATMUL_ROLES = keys_of(OPS["matmul"]), roles_of(OPS["matmul"])


def dot(args="w, x, k", more=""):
    return f'[matmul]\nf = {{ w = "Q4_0", x = "Q8_0", args = "{args}"{", " * bool(more)}{more} }}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (dot().replace("matmul", "matmull"), "unknown op 'matmull'. Did you mean 'matmul'?"),
        (dot().replace("args", "arg"), "[matmul] f: unknown key 'arg'. Did you mean 'args'?"),
        (dot().replace("Q4_0", "Q40"), "Did you mean 'Q4_0'?"),
        (dot("w, x, K"), "unknown role 'K'. Did you mean 'k'?"),
        (dot("w, x, k, nul"), "Did you mean 'null'?"),
        (dot("w, x, k:int32"), "Did you mean 'i32'?"),
        (dot("w, x, k, scratch", 'scratch = "size(token, k)"'), "scratch: unknown role 'token'. Did you mean 'tokens'"),
        (dot().replace("Q8_0", "Q4_0"), "llama.cpp multiplies Q4_0 by Q8_0"),
        (dot().replace("Q4_0", "Q8_K"), "llama.cpp has no matmul Q8_K"),
        (dot().replace(', args = "w, x, k"', ""), "the key 'args' is missing"),
        (dot("w, x"), "args must have 'k'"),
        (dot("w, x, rows, k"), "args must have 'out'"),
        (dot("w, x, out, rows, k, ith"), "both 'ith' and 'nth'"),
        (dot("w, x, k, scratch"), "go together"),
        (dot("w:i32, x, k"), "'w' is a pointer"),
        (dot("w, x, k:f32"), "only a number can"),
        (dot("w, x, k, --5:f32"), "only a number can"),
        (dot("w, x, k, 1.5:i32"), "1.5 is a float"),
        (dot("w, x, k, 4294967296:u32"), "does not fit in u32"),
        (dot("w, x, k" + ", 0" * 22), "the limit of 24"),
        (dot("w, x, k" + ", 0.0" * 9), "more than 8 float"),
        (dot(more='returns = "i32"'), "returns must be f32 or f64"),
        (dot(more='takes_null = "no"'), "must be true or false"),
        (dot(more="null_bias = false"), "'null_bias' is now called 'takes_null'"),
        (dot() + 'init = "setup"', "belongs above the first [section]"),
        ('[builds]\na = "a.so"\nagainst = "haswell"\n' + dot(), "[builds] against: this key belongs above"),
        ('[builds]\n"a,b" = "a.so"\n' + dot(), "A build cannot be called 'a,b'"),
        (dot() + '[dequantize]\nf = { type = "Q4_0", args = "x, out, k" }', "listed twice"),
        ('init = "setup("\n' + dot(), "is not a call"),
        ('[builds]\na = ""\n' + dot(), "[builds] a: the library's path is empty"),
        (dot() + "g =\u00a01", r"line 3, column 4): 'g =\xa01'"),
        (dot("{w, x}, k"), "a struct by value is not supported"),
        (dot("&{w, x, k}"), "Write k:i32 or k:i64"),
        (dot("&{w, x, k:i32"), "braces must pair up"),
        (dot("w, x, k, &{}"), "a struct needs a field"),
        (dot("w, x, k, 2:bool"), "does not fit in bool"),
        (dot("w, x, k = blocks"), "only strides and capacities can be joined"),
        (dot("w, x, k, bias.rows_capacity"), "so it must have 'bias' too"),
        (dot("w, x, k, w.heads_capacity"), "the role 'w.heads_capacity' is not supported"),
        (dot("w, x", "fixed = { k = 48 }"), "k must be a multiple of 32"),
        (dot("w, x", 'fixed = { k = "rows" }'), "k must be a whole number"),
        (dot(more='axes = { w = "k, rows" }'), "the Q4_0 blocks of w run along k"),
        (dot(more='axes = { w = "rows, heads" }'), "w must have rows and k in some order"),
        (dot(more='axes = { w = "k, rows" }').replace("Q4_0", "F32"), "so it must have 'rows' too, or a stride of w"),
        (dot(more='types = { out = "F16" }'), "the buffer 'out' is not supported"),
        (dot(more='types = { w = "F16" }'), "other keys give the type of w"),
        (dot("w, x, out, k", 'types = { out = "I32" }'), "out must be F32, F16 or BF16"),
        (dot(more='floats = "Q8_0"'), "floats must be F32, F16 or BF16"),
        ("", "no kernel is listed"),
        ("[matmul\n", "is not TOML in UTF-8"),
        ("#" * 2**20 + "\n", "is over 1 MiB"),
    ],
    ids=lambda text: text[-40:],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "kernels.toml").write_text(text)
    with pytest.raises(ParityError, match=re.escape(message)) as caught:
        read_manifest(tmp_path / "kernels.toml")
    assert "kernels.toml" in str(caught.value)


@pytest.mark.parametrize(
    "name", ["gelu_new", "rope_yarn", "log_softmax", "group_norm", "selu", "add1", "qmatmul", "matmul_t", "softmin"]
)
def test_an_unknown_op_is_not_taken_for_another(name):
    with pytest.raises(ParityError, match=f"the op '{name}' is not supported. These are: matmul, ") as caught:
        parse_manifest({name: {"f": {"args": "x, k"}}}, CONVENTIONS)
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "meant"), [("softmax", "soft_max"), ("RMSNorm", "rms_norm"), ("rpoe", "rope"), ("quantise", "quantize")]
)
def test_a_misspelt_op_is(name, meant):
    with pytest.raises(ParityError, match=f"Did you mean '{meant}'"):
        parse_manifest({name: {"f": {"args": "x, k"}}}, CONVENTIONS)


@pytest.mark.parametrize("line", [{"args": "x, k, position", "freq_bias": 1}, {"args": "x, k, position, freq_bias"}])
def test_an_unknown_setting_is_not_taken_for_another(line):
    with pytest.raises(ParityError, match="'freq_bias' is not supported"):
        parse_manifest({"rope": {"f": line}}, CONVENTIONS)


def test_a_file_from_windows(tmp_path):
    (tmp_path / "kernels.toml").write_text(CONVENTIONS.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_manifest(tmp_path / "kernels.toml").kernels == read_manifest(CONVENTIONS).kernels


def test_the_reference_has_every_key_and_role():
    text = REFERENCE.read_text()
    words = {*(TOP_KEYS.keys() - OPS.keys()), *MATMUL_KEYS, *MATMUL_ROLES, *roles_of(OPS["quantize"]), "type"}
    assert not [word for word in words if f"`{word}`" not in text and f"`[{word}]`" not in text]
    examples = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    assert examples
    for example in examples:
        parse_manifest(tomllib.loads(example), REFERENCE)


PIECES = (*"&{}=,:()-+.eE0x19 \0²٣*", "f32", "i32", "u64", "null", "eps", "dims", "--", "9" * 5000, *MATMUL_ROLES)
ODD_VALUES = (0, -1, 10**30, 1.5, float("nan"), True, "", [], [[]], [0, None], {}, {"a": {}}, "F32", "Q8_K", "neox")


def test_fuzz():
    noise, accepted = random.Random(1), 0
    documents = [tomllib.loads(path.read_text()) for path in (CONVENTIONS, OUR_MANIFEST, OTHERS)]
    lines = [(name, keys) for it in documents for name in OPS for keys in list(it.get(name, {}).values())[:20]]
    all_keys = sorted({*MATMUL_KEYS, "type", "eps", "mode", "dims", "takes_null"})

    def mutated(value):
        if not isinstance(value, str) or noise.random() < 0.3:
            return noise.choice(ODD_VALUES)
        at = noise.randrange(len(value) + 1)
        return value[:at] + "".join(noise.choices(PIECES, k=noise.randrange(4))) + value[at + noise.randrange(3) :]

    for _ in range(3000):
        section, keys = noise.choice(lines)
        document = {"init": "f(1, 2.0)", "builds": {"a": "a.so"}, section: {"f": dict(keys)}}
        table, names = noise.choice(
            [(document, list(TOP_KEYS)), (document["builds"], ["a"])]
            + [(document[section]["f"], names) for names in (all_keys, list(keys), ["args"])]
        )
        name = noise.choice(names)
        table[name] = mutated(table.get(name))
        with suppress(ParityError):
            accepted += bool(parse_manifest(document, CONVENTIONS))
    assert 100 < accepted < 2000
