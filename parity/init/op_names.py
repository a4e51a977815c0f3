"""What C code calls each op and its parameters. `parity init` guesses a function's op and arguments from this table.

Every pattern is a regular expression. A function's name is matched in snake case, by whole words. A parameter's name
is matched whole, in lower case and without its underscores.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from parity.ops.base import Op


@dataclass(frozen=True)
class Spelling:
    """One way to name a function of an op, with the arguments that such a function usually has."""

    pattern: str
    args: str = "x, out, k"  # the guess where nothing but the name is known
    precedence: int = 5  # the lowest that fits decides, so that `dequant_dot` is a dot
    sizes: tuple[str, ...] = ("rows", "k")  # in their usual order
    in_ggml: Mapping[str, str] = field(default_factory=dict)  # the args of ggml's own functions, by a name pattern


@dataclass(frozen=True)
class OpNames:
    spellings: Sequence[Spelling]
    parameters: Mapping[str, str] = field(default_factory=dict)  # by role, besides its own name and the common ones


def _at_end(words: str, unless_after: str = "") -> str:
    """The pattern of an everyday word, which names an op only where it ends the name: not in `get_scale_min`."""
    not_after = "".join(f"(?<!{word}_)" for word in unless_after.split())
    suffixes = r"inplace|forward|fwd|kernel|rows?|vec|ref|scalar|simd|neon|(avx|sse)\w*"
    return f"{not_after}({words})(?=(_+({suffixes}))*_*$)"


LAST = 10  # the precedence of a word that other ops' names may contain
GEMM = "[a-z]?gemm|[a-z]?mat_?mul|mul_?mat(?!_vec)|mmq?|linear"
ANY_PRODUCT = f"({GEMM}|[a-z]?gemv|mat_?vec|mul_mat_vec)"

# The names of parameters, by role: those that hold for every op, and then those that a few ops share.
COMMON_PARAMETERS = {
    "scratch": r".*(scratch|workspace).*|work|ws|wdata|tmp|temp",
    "out": r"(out|dst|dest|result).*|res|o|s|sum|.*out",
    "x": r"(act|inp|src|vec).*|in|x[qf].*|qx|gate|table|logits|scores",
    "k": r"(n|num)?(col|column|elem|element|value|channel)s?|numel|in(features|dim)|[dn]in|len|length|nperrow|ne00?"
    r"|dim|(head|hidden|embed|embedding|model)(dim|size)|hidden|d(model|head)|nembd|hd",
    "blocks": r"nb|(n|num)?(blocks?|blks?)(count|perrow)?",
    "rows": r"(n|num)?(rows?|ids|indices)|out(features|dim)|[dn]out|[no]c",
    "tokens": r"(n|num)?(tok|tokens?|batch)(size|count)?|n?seq(len)?",
    "heads": r"(n|num)?q?heads?|nh",
    "ith": r"tid|thread(id|idx|index)?",
    "nth": r"(n|num)?threads",
    "row_begin": r"(row|n)?(begin|start|first)(row)?|r(ow)?0|ir0",
    "row_end": r"(row|n)?(end|stop)(row)?|r(ow)?1|ir1",
    "scratch_size": r"(scratch|workspace|work|w)(size|bytes)",
}
WEIGHTS = "[vq]?w(q|t|ts|row|data|ptr|blocks?)?|.*weights?.*|mat(rix)?|row|packed.*"
NORM = {"weight": "w|weights|gamma|gain", "eps": "epsilon"}
GLU = {"y": "up"}
ROW_INDICES = {"indices": "idx|ids?|index|token", "index": "idx|ids?|index|token"}
ROUTING = {
    "ids": ".*(ids|idx|indices|indexes)|sel.*|rout(es|ing)|experts",
    "experts": "(n|num)experts?|expertcount|nas|e",
}
STATES = {
    "state": "s0?|h0?|.*state",
    "ids": "(state|cache|slot)_?(ids|idx|indices)",
    "new_state": "(new|final|next|out)_?state|state_?(out|new)|h_?t",
}
ROPE_ANGLES = {
    "factors": ".*factors",
    "dims": "ndims|nrot|rot(ary)?dims?",
    "freq_base": "theta|base",
    "n_ctx_orig": "orig.*(ctx|context|pos).*",
}
ROPE = {
    **ROPE_ANGLES,
    "positions": "pos",
    "cos": "(freqs?|rope)?cos(ines?)?|fcr",
    "sin": "(freqs?|rope)?sin(es?)?|fci",
    "cos_sin": "cossin",
    "cis": "freqs?cis",
    "cos_table": ".*cos(cached?|table|tab|lut)",
    "sin_table": "(rope)?sin(cached?|table|tab|lut)",
    "cos_sin_table": "cossin(cached?|table)",
    "cis_table": ".*cis(cached?|table)",
    "position": "pos",
    "n_past": "posoffset|startpos|pos0|pastlen",
    "table_rows": "max(seq(len)?|pos(itions?)?)",
}

OP_NAMES: Mapping[str, OpNames] = {
    # Products and block types
    "matmul": OpNames(
        [
            Spelling(GEMM, "x, w, out, tokens, rows, k", precedence=0, sizes=("tokens", "rows", "k")),
            Spelling("[a-z]?gemv|[a-z]?mat_?vec|mul_mat_vec|m?mvq?", "w, x, out, rows, k", precedence=0),
            Spelling(
                "(vec|[a-z])?dot(prod|product)?",
                "w, x, k",
                precedence=0,
                in_ggml={"ggml|vec_dot": "k, out, 0, w, 0, x, 0, 1"},
            ),
        ],
        {"w": WEIGHTS, "bias": ".*bias.*"},
    ),
    "mul_mat_id": OpNames(
        [
            Spelling(
                f"{ANY_PRODUCT}_(ids?|moe|experts?)|(moe|experts?|indexed|routed)_{ANY_PRODUCT}|mmid",
                "x, w, ids, out, tokens, used, rows, k",
                precedence=-1,
                sizes=("tokens", "used", "rows", "k"),
            )
        ],
        {
            **ROUTING,
            "w": f"{WEIGHTS}|as",
            "used": "(n|num)?(experts?)?(used|active|selected|slots|ids)|topk|.*expertspertok(en)?",
            "x_rows": "ne11|[xa](rows)?pertoken|inputrows",
        },
    ),
    "add_id": OpNames(
        [
            Spelling(
                "add_ids?|(moe|experts?)_(add_)?bias(es)?|add_(moe|experts?)_bias(es)?",
                "x, bias, ids, out, tokens, used, k",
                precedence=-1,
                sizes=("tokens", "used", "k"),
            )
        ],
        {**ROUTING, "bias": ".*bias.*|b"},
    ),
    "hadamard": OpNames([Spelling("hadamard(?!_prod)|f?wht", precedence=4)]),
    "dequantize": OpNames(
        [
            Spelling(
                "deq|dequant(i[sz]e)?|unpack|decode|expand|gives_f32",
                precedence=2,
                in_ggml={"dequantize_row": "x, out, k"},
            )
        ]
    ),
    "quantize": OpNames(
        [
            Spelling(
                "quant(i[sz]e)?|encode|takes_f32",
                precedence=3,
                in_ggml={"quantize_row": "x, out, k", "ggml_quantize": "x, out, rows, k, importance"},
            ),
            Spelling("(pre|re)?pack", precedence=3),
        ],
        {"importance": "imatrix|quantweights"},
    ),
    "get_rows": OpNames([Spelling("get_rows?|embed(ding)?", "x, indices, out, rows, k", precedence=1)], ROW_INDICES),
    "set_rows": OpNames([Spelling("set_rows?", "x, indices, out, rows, k", precedence=1)], ROW_INDICES),
    # Two operands
    "add": OpNames([Spelling("add", "x, y, out, k", precedence=8)]),
    "sub": OpNames([Spelling(_at_end("sub|subtract"), "x, y, out, k", precedence=LAST)]),
    "mul": OpNames([Spelling("mul", "x, y, out, k", precedence=9)]),
    "div": OpNames([Spelling(_at_end("div|divide", unless_after="ceil"), "x, y, out, k", precedence=LAST)]),
    # Norms, sums and sorting
    "rms_norm": OpNames([Spelling("rms_?norm", "x, weight, out, k, eps", precedence=4)], NORM),
    "layer_norm": OpNames(
        [Spelling("layer_?norm", "x, weight, bias, out, k, eps", precedence=4)], {**NORM, "bias": "b|beta|.*bias.*"}
    ),
    "l2_norm": OpNames([Spelling("l2_?norm(ali[sz]e)?", "x, out, k, eps", precedence=4)], {"eps": "epsilon"}),
    "sum_rows": OpNames([Spelling("sum_?rows?|rows?_?sums?|(vec|reduce)_sum", "x, out, rows, k", precedence=7)]),
    "argsort": OpNames(
        [Spelling("arg_?sort|sort_(indices|idx)", "x, out, rows, k", precedence=2)],
        {"order": "desc(ending)?|reversed?"},
    ),
    "top_k": OpNames(
        [Spelling("top_?k", "x, out, rows, k, top", precedence=1)],
        {"top": "k|topk|(n|num)?(experts?)?(used|active|selected|best|top)"},
    ),
    # Attention
    "soft_max": OpNames([Spelling("soft_?max", precedence=6)]),
    "soft_max_ext": OpNames(
        [
            Spelling(
                "(causal|masked|alibi|attn|attention)_soft_?max|soft_?max_(causal|masked|alibi|ext|sinks?)",
                "x, heads, tokens, k",
                sizes=("heads", "tokens", "k"),
            )
        ],
        {
            "x": "scores|att|logits",
            "sinks": ".*sinks?",
            "slopes": ".*slopes",
            "tokens": "n(um)?(q|queries)|qlen",
            "causal": "iscausal",
            "window": "(sliding)?window(size)?|nswa",
            "n_past": "pos(offset)?|startpos",
        },
    ),
    "flash_attn": OpNames(
        [
            Spelling(
                "(flash_?)?att(entio)?n|sdpa|mha|gqa",
                "x, k_cache, v_cache, out, tokens, keys, heads, k",
                precedence=2,
                sizes=("tokens", "keys", "heads", "kv_heads", "k", "v_size"),
            )
        ],
        {
            "x": "q|quer(y|ies)",
            "k_cache": "k|keys?|k(ey)?cache",
            "v_cache": "v|values?|v(al(ue)?)?cache",
            "mask": ".*mask",
            "sinks": "sinks?",
            "tokens": "n?(q|queries)|(q|query)len|(seq)?lenq|tq",
            "heads": "(n|num)?q?heads?|nh|h",
            "kv_heads": "(n|num)?kvheads?|n?headskv|nheadkv|hkv|nkvh",
            "keys": "(n|num)?(keys|kv)|(kv|k|cache|ctx)(len|tokens)|(seq)?lenkv?|tk",
            "v_size": "dv|v(head)?(dim|size)|head(dim|size)v",
            "causal": "(is)?causal",
        },
    ),
    "rope": OpNames([Spelling("rope|rotary", "x, k, position", precedence=7, sizes=("tokens", "heads", "k"))], ROPE),
    "rope_qk": OpNames(
        [
            Spelling(
                "(rope|rotary)(_[a-z0-9]+)*_qk|qk_(rope|rotary)",
                "x, y, positions, tokens, heads, kv_heads, k",
                precedence=6,
                sizes=("tokens", "heads", "kv_heads", "k"),
            )
        ],
        {
            **ROPE,
            "x": "q|query|queries",
            "y": "k|keys?",
            "out": "qout|outq",
            "y_out": "kout|outk",
            "kv_heads": "n(um)?(kvheads?|headskv|headkv|kheads)",
        },
    ),
    "mrope": OpNames(
        [
            Spelling(
                "i?m_?rope|rope_multi",
                "x, positions, sections, tokens, heads, k",
                precedence=6,
                sizes=("tokens", "heads", "k"),
            )
        ],
        {**ROPE_ANGLES, "positions": "pos(ition)?(ids)?", "sections": ".*sections?"},
    ),
    # Activations
    "silu": OpNames([Spelling("silu", precedence=6)]),
    "gelu": OpNames([Spelling("gelu(?!_(quick|erf|and|mul))", precedence=6)]),
    "gelu_erf": OpNames([Spelling("gelu_?(erf|exact)|(erf|exact)_gelu")]),
    "gelu_quick": OpNames([Spelling("gelu_?quick|quick_?gelu")]),
    "softplus": OpNames([Spelling("soft_?plus", precedence=6)]),
    "sigmoid": OpNames([Spelling(_at_end("sigmoid|logistic", unless_after="hard log"), precedence=LAST)]),
    "tanh": OpNames([Spelling(_at_end("tanhf?", unless_after="hard"), precedence=LAST)]),
    "relu": OpNames([Spelling(_at_end("relu", unless_after="leaky squared bias"), precedence=LAST)]),
    "exp": OpNames([Spelling(_at_end("expf?", unless_after="sum log"), precedence=LAST)]),
    "neg": OpNames([Spelling(_at_end("neg|negate"), precedence=LAST)]),
    "sqr": OpNames([Spelling(_at_end("sqr|square", unless_after="sum mean relu"), precedence=LAST)]),
    "sqrt": OpNames([Spelling(_at_end("sqrtf?", unless_after="inv inverse recip reciprocal"), precedence=LAST)]),
    "scale": OpNames(
        [Spelling(_at_end("scale(_bias)?", unless_after="get set"), "x, out, k, scale", precedence=LAST)],
        {"scale": "s|v|a|alpha|factor", "shift": "b|beta|bias|offset"},
    ),
    "clamp": OpNames(
        [Spelling(_at_end("clamp|clip"), "x, out, k, min, max", precedence=LAST)],
        {"min": "lo|low|lower|min.*", "max": "hi|high|upper|max.*"},
    ),
    # Gated activations
    "swiglu": OpNames([Spelling("swi_?glu|silu_(and_)?mul", "x, y, out, k")], GLU),
    "swiglu_clamp": OpNames(
        [Spelling("swi_?glu_clamp(ed)?|clamp(ed)?_swi_?glu", "x, y, out, k, limit", precedence=4)],
        {**GLU, "limit": ".*limit"},
    ),
    "swiglu_oai": OpNames(
        [Spelling("swi_?glu_?(oai|openai|gpt_?oss)|(oai|gpt_?oss)_(swi_?)?glu", "x, y, out, k", precedence=3)],
        {**GLU, "limit": ".*limit"},
    ),
    "geglu": OpNames([Spelling("ge_?glu|gelu_(tanh_)?(and_)?mul", "x, y, out, k")], GLU),
    "geglu_erf": OpNames([Spelling("ge_?glu_(erf|exact)|gelu_erf_(and_)?mul", "x, y, out, k", precedence=4)], GLU),
    "geglu_quick": OpNames(
        [Spelling("ge_?glu_quick|quick_ge_?glu|(gelu_quick|quick_gelu)_(and_)?mul", "x, y, out, k", precedence=4)], GLU
    ),
    "reglu": OpNames([Spelling("re_?glu|relu_(and_)?mul", "x, y, out, k")], GLU),
    # Recurrent ops
    "ssm_conv": OpNames(
        [
            Spelling(
                "(ssm|causal|short)_?conv(_?1_?d)?(_?(step|update))?",
                "x, state, weight, out, tokens, channels, k",
                precedence=1,
                sizes=("sequences", "tokens", "channels", "k"),
            )
        ],
        {
            **STATES,
            "weight": "w|c|kernel|filter|conv_?w(eight)?",
            "bias": "b",
            "window": "sx|conv_?x",
            "channels": "d_?inner|dim|conv_?dim",
        },
    ),
    "ssm_scan": OpNames(
        [
            Spelling(
                "(ssm|selective|mamba[12]?|ssd)_?(chunk_?)?(scan|step|(state_?)?update)",
                "x, dt, a, b, c, state, out, tokens, heads, head_dim, groups, k",
                precedence=1,
                sizes=("sequences", "tokens", "heads", "head_dim", "groups", "k"),
            )
        ],
        {
            **STATES,
            "x": "u",
            "dt": "delta",
            "dt_bias": "delta_?bias",
            "skip": "d",
            "heads": "n_?heads?|d_?inner|channels",
            "head_dim": "head_?(dim|size)|d_?head",
            "groups": "n_?groups?",
        },
    ),
    "gated_delta_net": OpNames(
        [
            Spelling(
                "(recurrent_?|chunk(ed)?_?)?(gated_?)?delta_?(net|rule)(_?(step|update))?|gated_?delta|gdn|kda",
                "query, key, x, gate, beta, state, out, tokens, heads, k",
                precedence=1,
                sizes=("sequences", "tokens", "heads", "key_heads", "k"),
            )
        ],
        {
            **STATES,
            "x": "v|values?",
            "query": "q",
            "key": "k|keys",
            "gate": "g|log_?decay",
            "beta": "b",
            "heads": "n_?(v_?)?heads?|h_?v",
            "key_heads": "(n|num)?_?q?k_?heads?|h_?k",
        },
    ),
    # A word such as `abs` or `log` is in the names of many helpers, so it names an op only where it stands alone.
    **{
        name: OpNames([Spelling(f"^{_at_end(name)}", precedence=LAST)])
        for name in ("abs", "ceil", "round", "log", "mean")
    },
    "unit_step": OpNames([Spelling("heaviside|unit_?step|^step(?=_+$)")]),  # a bare `step` only before a type
    "int_to_float": OpNames([Spelling("(i32|int(32)?)_to(?=_*$)")]),
    "float_to_int": OpNames([Spelling("^_*to_(i32|int(32)?)")]),
    "rope_back": OpNames(
        [Spelling("rope_back", precedence=0, sizes=("tokens", "heads", "k"))],
        {role: ROPE_ANGLES[role] for role in ("factors", "dims", "freq_base", "n_ctx_orig")},
    ),
    "pool_2d": OpNames([Spelling("pool_?2d")], {"pad0": "padding0|p0", "pad1": "padding1|p1"}),
}


def names_of(op: Op | type[Op]) -> OpNames:
    """The op's entry in the table. An op without one is known by its own name."""
    return OP_NAMES.get(op.name) or OpNames([Spelling(op.name)])
