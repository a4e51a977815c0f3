"""Every cause that a result can name, and its usual fix. Scripts rely on the slugs; docs/verdicts.md explains them."""

from dataclasses import dataclass

ACCEPT = "or pass --accept rounding"
SAME_ORDER = f"sum in the reference's order, {ACCEPT}"
KEEP_INSIDE = "keep the last vector, tile or look-ahead inside the buffer; if it is, check args in the manifest"

FIXES: dict[str, str | None] = {
    # Float orders
    "fused-multiply-add": "compile with -ffp-contract=off, and use no FMA intrinsic or mul_add",
    "not-fused": f"fuse where the reference does, with fmaf or an FMA intrinsic, {ACCEPT}",
    "lanes": SAME_ORDER,
    "reduction-tree": f"add up the lanes as the reference does, {ACCEPT}",
    "block-order": SAME_ORDER,
    "scale-grouping": f"multiply the scales as the reference does, {ACCEPT}",
    "mins-order": f"add the mins where the reference does, {ACCEPT}",
    "tail-order": f"sum leftover blocks as the reference does, {ACCEPT}",
    "float-products": f"sum each block's products as integers and scale once, {ACCEPT}",
    "double-accumulation": f"accumulate in float, {ACCEPT}",
    "float-accumulation": f"accumulate in double, or name a reference that does not with --against, {ACCEPT}",
    "bias-first": "add the bias to the finished sum",
    "signed-zero": "form the value as the reference does: d * (code - 8) can be -0 where d * code - d * 8 is +0",
    "batch-dependent": "give full tiles and leftovers the same float order",
    "layout-dependent": "keep the float order independent of addresses, strides and row splits",
    "other-formula": f"use the reference's formula, {ACCEPT}",
    "other-order": SAME_ORDER,
    # Quantizers
    "tie-rule": "round ties as the reference does: roundf goes away from zero, rintf and cvtps2dq to even",
    "reciprocal": "scale the values by the reference's formula",
    "equal-peaks": "take the first of two equal magnitudes: compare with >, not >=",
    "truncation": "round to nearest: a cast cuts toward zero",
    "scale-divisor": "divide the block's peak by the reference's constant",
    "block-peak": "take the scale from the same value as the reference",
    "unclamped": "clamp the code to its range before packing it",
    "zero-block": "where the block's peak is 0, store a scale of 0 and do not divide by it",
    "block-sum": "store the sum as the reference forms it, from the codes",
    "scale-search": "port llama.cpp's search step by step, or pass --accept approximate",
    # Other methods
    "activations-not-quantized": "quantize the activations as llama.cpp does, or pass --accept approximate",
    "activation-format": "treat the activations as the reference does, or pass --accept approximate",
    "method-depends-on-k": "treat the activations alike at every K, or pass --accept approximate",
    "sum-recomputed": "multiply m by the block's stored s, or pass --accept approximate",
    "offset-in-float": "take the offset out of each block's integer sum, or pass --accept approximate",
    "narrow-operands": "multiply the codes as integers and scale once a block, or pass --accept approximate",
    "flush-to-zero": "turn subnormals on if the device has them, or pass --accept approximate",
    "coarse-exp": "use a more precise exp, or pass --accept approximate",
    "coarse-sqrt": "use 1 / sqrtf, or pass --accept approximate",
    "coarse-division": "divide in float32, or pass --accept approximate",
    "coarse-sincos": "use sinf and cosf, or pass --accept approximate",
    # Reading blocks
    "layout": "follow ggml's packing, in which the codes that share a byte are not neighbours",
    "high-bits": "take each code's high bits from where ggml packs them",
    "group-scales": "unpack the group scales as ggml packs them",
    "mins": "unpack and apply the mins as ggml does",
    "field-offset": "declare the block's fields in ggml's order, with no padding",
    "block-stride": "step by the size of ggml's block",
    "zero-point": "subtract the type's zero point from each code",
    "levels": "map each code to the type's level",
    "unsigned-weights": "sign-extend the weights. If the source does, suspect GCC 12.2: it errs so for VNNI and i8mm",
    "unsigned-activations": "read the activations as signed bytes; in maddubs and dpbusd they are the second operand",
    "misread-weights": None,
    "table-entry": "compare that entry of the kernel's table with ggml's",
    "subnormal-scale": "convert subnormal halves too: they are mantissa * 2^-24",
    "scale-misread": "decode the scale as the type stores it, and apply it once",
    # Arithmetic
    "constant-factor": "look for that factor in the scale or the table of levels",
    "saturation": "widen before adding, or keep the operands of maddubs small enough for 16 bits",
    "overflow": "widen the integer sums to 32 bits",
    "sign-trick": "-128 has no negative in 8 bits: move the sign to the other operand, or widen first",
    "half-precision": "convert to float32 before any arithmetic",
    "not-stabilized": "subtract the row's largest value before exp, and keep exp from overflowing",
    "setting": "use the value that is passed, or state the built-in one in the manifest",
    "operand": "check the order of args in the manifest, then how the kernel uses that buffer",
    "wrong-formula": None,
    # Loops and calling
    "arguments": "correct args in the manifest",
    "types": "correct the types in the manifest",
    "dropped-tail": "add a loop for what is left after the last full step",
    "length-limit": "remove the fixed limit, or fail loudly above it",
    "length-dependent": None,
    "size-dependent": "look at the path, tile, panel or counter that starts at these sizes",
    "value-dependent": "step through the shrunk input, and look for a branch or a range that depends on the values",
    "position-limit": "keep positions in 32 bits or more, and any table of angles as long as the context",
    "block-pairing": "advance the scales and the codes of both operands together",
    "block-count": "add each block to the sum exactly once",
    "not-written": "write every output; if the kernel does, check the order of args in the manifest",
    "accumulates": "assign to the output, or clear it first",
    "reads-old-output": "assign to the output: 0 times NaN is NaN, so a beta of 0 needs a path of its own",
    "race": "give each part its own temporaries and outputs",
    "not-repeatable": "look for a race between its threads, or for memory that it reads before writing",
    "write-after-return": "join every thread before returning",
    "calling-convention": "save and restore it, or list it among the assembly's clobbers",
    "dirty-scratch": "clear the scratch buffer before use",
    "stateful": "keep nothing between calls",
    "bias": "add bias[row] once to each finished sum",
    "stride": "step from row to row by the stride that is passed",
    "row-split": "give part ith the rows from rows * ith / nth up to rows * (ith + 1) / nth",
    "tile-leftover": "handle the rows and tokens that do not fill a tile",
    "misplaced-output": "write out[token * rows + row]; if the kernel does, check rows and tokens in the manifest",
    "sum-not-reset": "start each output's sum at zero",
    "wrong-in-batch": "check how each row's and token's offset and scale are found, in any tiled path too",
    "address-dependent": "read nothing outside the buffers, and assume no alignment",
    "float-mode": "restore the float mode (MXCSR, FPCR or frm) before returning",
    "shape": "return an array of that type and shape",
    "unexplained": None,
    "internal-error": "the verdict stands, but this is parity's fault and not the kernel's: please report it",
    # Crashes
    "read-past-end": KEEP_INSIDE,
    "write-past-end": KEEP_INSIDE,
    "read-before-start": "look for an index that goes below 0, or a pointer rounded down",
    "write-before-start": "look for an index that goes below 0, or a pointer rounded down",
    "input-changed": "work on a copy: llama.cpp uses weights and activations again",
    "misaligned": "use unaligned loads and stores: GGUF blocks keep no vector alignment",
    "null-bias": "test bias for NULL, or put takes_null = false in the manifest",
    "sigsegv": "check the order of args in the manifest, then run the kernel under a sanitizer",
    "sigbus": "run the kernel under a sanitizer",
    "sigill": "label the build with its ISA to get a CPU check, or compile it for this CPU",
    "sigfpe": "look for an integer division by zero",
    "sigabrt": None,
    "signal": None,
    "exit": None,
    "timeout": "look for a loop that steps over its end; if the kernel is only slow, raise --timeout",
    "memory": "free what the kernel allocates; if it needs that much, set PARITY_KERNEL_MEMORY to more MiB",
    "exception": None,
    # Nothing to diagnose
    "no-reference": None,
    "libm-differs": None,
    "symbol-absent": None,
    "cannot-run-here": None,
    "cannot-call": None,
    "cannot-take-node": None,
}


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    detail: str
    fix: str | None = None  # where the usual one does not fit
    is_partial: bool = False  # it tells what goes wrong, and the sizes and settings that this needs would tell more

    def __post_init__(self) -> None:
        assert self.cause in FIXES, self.cause
