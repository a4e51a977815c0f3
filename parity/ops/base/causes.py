"""Every cause that a result can name, with its meaning and its usual fix. Scripts rely on the slugs."""

from dataclasses import dataclass
from typing import NamedTuple

NO_FIX = ""  # for a diagnosis from which not even its cause's usual fix follows
ACCEPT = "or pass --accept rounding"
SAME_ORDER = f"sum in the reference's order, {ACCEPT}"


class Cause(NamedTuple):
    slug: str
    meaning: str  # what the kernel does
    fix: str | None = None  # only one that follows from the cause, whatever the detail is


# By the heading under which a reference lists them.
CAUSES: dict[str, list[Cause]] = {
    "Float orders": [
        Cause(
            "fused-multiply-add",
            "Fuses a multiply and an add that the reference rounds apart",
            "compile with -ffp-contract=off, and use no FMA intrinsic or mul_add",
        ),
        Cause(
            "not-fused",
            "Rounds a multiply and an add apart that the reference fuses",
            "fuse where the reference does, with fmaf or an FMA intrinsic, or pass --accept rounding",
        ),
        Cause("lanes", "Has other lanes, or another number of accumulators", SAME_ORDER),
        Cause(
            "reduction-tree",
            "Adds up its lanes in another order",
            "add up the lanes as the reference does, or pass --accept rounding",
        ),
        Cause(
            "block-order",
            "Sums the blocks backwards, in pairs, by halving, with compensation, or in panels along K",
            SAME_ORDER,
        ),
        Cause(
            "scale-grouping",
            "Multiplies the scales and the integer sum in another order, or group by group",
            "multiply the scales as the reference does, or pass --accept rounding",
        ),
        Cause(
            "mins-order",
            "Adds the mins at another point",
            "add the mins where the reference does, or pass --accept rounding",
        ),
        Cause(
            "tail-order",
            "Adds leftover blocks at another point",
            "sum leftover blocks as the reference does, or pass --accept rounding",
        ),
        Cause("bias-first", "Starts its sum from the bias", "add the bias to the finished sum"),
        Cause(
            "float-products",
            "Dequantizes both sides, and sums float products",
            "sum each block's products as integers and scale once, or pass --accept rounding",
        ),
        Cause(
            "double-accumulation",
            "Accumulates in more than float32, and the reference does not",
            "accumulate in float, or pass --accept rounding",
        ),
        Cause(
            "float-accumulation",
            "Accumulates in float32, and the reference in more",
            "accumulate in double, or name a reference that does not with --against, or pass --accept rounding",
        ),
        Cause(
            "signed-zero",
            "Differs only in the sign of zeros",
            "form the value as the reference does: d * (code - 8) can be -0 where d * code - d * 8 is +0",
        ),
        Cause(
            "batch-dependent",
            "Gives one output other bits in another batch",
            "give full tiles and leftovers the same float order",
        ),
        Cause(
            "layout-dependent",
            "Gives one output other bits at another address, stride or row split",
            "keep the float order independent of addresses, strides and row splits",
        ),
        Cause(
            "other-formula",
            "Writes the op in another known way",
            "use the reference's formula, or pass --accept rounding",
        ),
        Cause("other-order", "Has a float order that parity does not know", SAME_ORDER),
    ],
    "Quantizers": [
        Cause(
            "tie-rule",
            "Rounds halves another way",
            "round ties as the reference does: roundf goes away from zero, rintf and cvtps2dq to even",
        ),
        Cause(
            "reciprocal",
            "Multiplies by 1 / d or 127 / peak, or divides, where the reference does another of these",
            "scale the values by the reference's formula",
        ),
        Cause(
            "equal-peaks",
            "Takes the other of two values of equal size as the peak",
            "take the first of two equal magnitudes: compare with >, not >=",
        ),
        Cause("truncation", "Cuts where it should round", "round to nearest: a cast cuts toward zero"),
        Cause(
            "scale-divisor",
            "Divides the peak by another constant, such as 128 for 127",
            "divide the block's peak by the reference's constant",
        ),
        Cause(
            "block-peak",
            "Takes its scale from another value, or with another sign",
            "take the scale from the same value as the reference",
        ),
        Cause(
            "unclamped",
            "Lets a code past the largest wrap around, or spill into the next nibble",
            "clamp the code to its range before packing it",
        ),
        Cause(
            "zero-block",
            "Differs in zero or tiny blocks, as with a NaN scale",
            "where the block's peak is 0, store a scale of 0 and do not divide by it",
        ),
        Cause("block-sum", "Stores another s or bsums", "store the sum as the reference forms it, from the codes"),
    ],
    "Other methods": [
        Cause(
            "activations-not-quantized",
            "Multiplies by the float activations",
            "quantize the activations as llama.cpp does, or pass --accept approximate",
        ),
        Cause(
            "activation-format",
            "Converts the activations to another type than llama.cpp does",
            "treat the activations as the reference does, or pass --accept approximate",
        ),
        Cause(
            "method-depends-on-k",
            "Treats the activations in one way at some K and in another at others",
            "treat the activations alike at every K, or pass --accept approximate",
        ),
        Cause(
            "sum-recomputed",
            "Sums Q8_1 activations itself, and does not use their stored sum",
            "multiply m by the block's stored s, or pass --accept approximate",
        ),
        Cause(
            "offset-in-float",
            "Adds 128 to make codes unsigned, and takes that out in float",
            "take the offset out of each block's integer sum, or pass --accept approximate",
        ),
        Cause(
            "narrow-operands",
            "Rounds its operands to F16 or BF16",
            "keep the operands and the sums in float32 or as integers, or pass --accept approximate",
        ),
        Cause(
            "scale-search",
            "Quantizes weights with other scales that fit about as well",
            "port llama.cpp's search step by step, or pass --accept approximate",
        ),
        Cause("coarse-exp", "Approximates exp", "use a more precise exp, or pass --accept approximate"),
        Cause("coarse-sqrt", "Approximates a square root", "use 1 / sqrtf, or pass --accept approximate"),
        Cause("coarse-division", "Approximates a division", "divide in float32, or pass --accept approximate"),
        Cause("coarse-sincos", "Approximates sines and cosines", "use sinf and cosf, or pass --accept approximate"),
        Cause(
            "flush-to-zero",
            "On a device, takes subnormal floats to be zero",
            "turn subnormals on if the device has them, or pass --accept approximate",
        ),
    ],
    "Reading blocks": [
        Cause(
            "layout",
            'Reads or writes codes in other places: "x[1] meets w[16]"',
            "follow ggml's packing, in which the codes that share a byte are not neighbours",
        ),
        Cause(
            "high-bits",
            "Has only the codes' high bits from elsewhere, or inverted",
            "take each code's high bits from where ggml packs them",
        ),
        Cause("group-scales", "Misreads or misapplies the group scales", "unpack the group scales as ggml packs them"),
        Cause("mins", "Misreads or misapplies the mins", "unpack and apply the mins as ggml does"),
        Cause(
            "field-offset",
            "Has a block's fields in other places",
            "declare the block's fields in ggml's order, with no padding",
        ),
        Cause("block-stride", "Steps by another block size", "step by the size of ggml's block"),
        Cause("zero-point", "Subtracts another zero point", "subtract the type's zero point from each code"),
        Cause("levels", "Maps codes to other levels", "map each code to the type's level"),
        Cause(
            "unsigned-weights",
            "Reads a weight of -1 as 255",
            "sign-extend the weights. If the source does, suspect GCC 12.2: it errs so for VNNI and i8mm",
        ),
        Cause(
            "unsigned-activations",
            "Reads an activation of -1 as 255",
            "read the activations as signed bytes; in maddubs and dpbusd they are the second operand",
        ),
        Cause(
            "table-entry",
            "Misreads a few entries of a grid, which the detail names",
            "compare that entry of the kernel's table with ggml's",
        ),
        Cause("misread-weights", "Misreads the weights at the positions given"),
        Cause(
            "subnormal-scale",
            "Flushes, halves or misreads subnormal halves",
            "convert subnormal halves too: they are mantissa * 2^-24",
        ),
        Cause(
            "scale-misread",
            "Drops a scale's sign, ignores it, or decodes it as another type",
            "decode the scale as the type stores it, and apply it once",
        ),
    ],
    "Arithmetic": [
        Cause("constant-factor", "Is off by one factor throughout"),
        Cause(
            "saturation",
            "Clips an integer sum or a conversion",
            "widen before adding, or keep the operands of maddubs small enough for 16 bits",
        ),
        Cause("overflow", "Lets an integer sum wrap around", "widen the integer sums to 32 bits"),
        Cause(
            "sign-trick",
            "Cannot negate -128",
            "-128 has no negative in 8 bits: move the sign to the other operand, or widen first",
        ),
        Cause(
            "half-precision",
            "Rounds inputs, products or sums to a 16-bit float",
            "convert to float32 before any arithmetic",
        ),
        Cause(
            "not-stabilized",
            "Overflows in exp",
            "subtract the row's largest value before exp, and keep exp from overflowing",
        ),
        Cause("setting", "Is right for another value of a setting, such as eps or mode"),
        Cause("operand", "Ignores, swaps, changes or wrongly indexes an operand"),
        Cause("wrong-formula", "Computes another function, which the detail names"),
        Cause("row-factor", "Has rows that are right but for one factor or one added term"),
        Cause("wrong-keys", "Is an attention that sees other keys than it should"),
        Cause("wrong-weights", "Is an attention that sees the right keys, with other weights"),
        Cause(
            "finite-mask", "Gives hidden keys a low but finite score", "skip hidden keys, or give them a score of -inf"
        ),
        Cause("wrong-rotation", "Is a rope that gives some pairs another partner, angle or gain"),
        Cause("wrong-route", "Gives a slot another expert or another row of x"),
        Cause("wrong-state", "Is a scan that takes in, carries or leaves its state wrongly"),
    ],
    "Loops and calling": [
        Cause(
            "arguments",
            "Is right with other args in its manifest line, which the fix gives",
            "correct args in the manifest",
        ),
        Cause("types", "Is right when the manifest gives it another w, x or type", "correct the types in the manifest"),
        Cause("dropped-tail", "Leaves out the end of a row", "add a loop for what is left after the last full step"),
        Cause(
            "length-limit",
            "Stops, writes nothing or crashes above some K, which is found by bisection",
            "remove the fixed limit, or fail loudly above it",
        ),
        Cause("length-dependent", "Is wrong at some K on values that are right in a shorter row"),
        Cause("size-dependent", "Fails at some sizes, and is right at the others given"),
        Cause("value-dependent", "Fails only on some values"),
        Cause("feature-dependent", "Fails on a call that is right with the settings, operands or layout given"),
        Cause(
            "position-limit",
            "Is a rope that is wrong above some position, which is found by bisection",
            "keep positions in 32 bits or more, and any table of angles as long as the context",
        ),
        Cause("offset-overflow", "Is wrong once an offset passes 31 or 32 bits", "compute offsets in 64 bits"),
        Cause(
            "block-pairing",
            "Takes a scale or codes from another block",
            "advance the scales and the codes of both operands together",
        ),
        Cause("block-count", "Does not add each block once", "add each block to the sum exactly once"),
        Cause("not-written", "Leaves output as it found it", "write every output"),
        Cause("accumulates", "Is right only if the output starts as zeros", "assign to the output, or clear it first"),
        Cause(
            "dirty-scratch",
            "Is right only if the scratch buffer starts as zeros",
            "clear the scratch buffer before use",
        ),
        Cause(
            "reads-old-output",
            "Is right unless the output starts as NaN, as when it is multiplied by a beta of 0",
            "assign to the output: 0 times NaN is NaN, so a beta of 0 needs a path of its own",
        ),
        Cause(
            "race",
            "Fails when its parts run at once, and never when they run in turn",
            "give each part its own temporaries and outputs",
        ),
        Cause(
            "not-repeatable",
            "Gives other values for the same calls in a new process",
            "look for a race between its threads, or for memory that it reads before writing",
        ),
        Cause(
            "write-after-return",
            "Leaves a thread that writes to the output after the call",
            "join every thread before returning",
        ),
        Cause("stateful", "Depends on earlier calls", "keep nothing between calls"),
        Cause("bias", "Ignores or misapplies the bias", "add bias[row] once to each finished sum"),
        Cause("stride", "Steps through a buffer by the wrong stride", "step through the buffer by its own stride"),
        Cause("row-split", "Fails when its work is split into parts, or writes outside its part"),
        Cause("tile-leftover", "Is right only in full tiles", "handle the rows and tokens that do not fill a tile"),
        Cause("misplaced-output", "Puts right values in other places"),
        Cause("sum-not-reset", "Carries one sum into the next", "start each output's sum at zero"),
        Cause(
            "wrong-in-batch",
            "Is right for one token and one row, and otherwise wrong in a batch",
        ),
        Cause(
            "address-dependent",
            "Is wrong unless a buffer is aligned and has room around it, or with NaN beside its rows",
            "read nothing outside the buffers, and assume no alignment",
        ),
        Cause(
            "float-mode",
            "Returns with flush-to-zero or another rounding direction set",
            "restore the float mode (MXCSR, FPCR or frm) before returning",
        ),
        Cause(
            "calling-convention",
            "Returns with a register or CPU state changed that the ABI preserves",
            "save and restore it, or list it among the assembly's clobbers",
        ),
        Cause(
            "shape", "Is a Python function that returns another type or shape", "return an array of that type and shape"
        ),
        Cause("unexplained", "Is wrong at the places given, and no experiment found why"),
        Cause(
            "internal-error",
            "Has its verdict, but parity's own diagnosis failed. Please report it",
            "the verdict stands, but this is parity's fault and not the kernel's: please report it",
        ),
    ],
    "Crashes": [
        Cause("read-past-end", "Reads past the end of a buffer"),
        Cause(
            "read-before-start",
            "Reads before the start of a buffer",
            "look for an index that goes below 0, or a pointer rounded down",
        ),
        Cause("write-past-end", "Writes past the end of a buffer", "check the index and the width of its last store"),
        Cause(
            "write-before-start",
            "Writes before the start of a buffer",
            "look for an index that goes below 0, or a pointer rounded down",
        ),
        Cause("input-changed", "Writes to an input", "work on a copy: llama.cpp uses weights and activations again"),
        Cause(
            "misaligned",
            "Needs more alignment than the type has",
            "use unaligned loads and stores: GGUF blocks keep no vector alignment",
        ),
        Cause("null-bias", "Reads a NULL bias", "test bias for NULL, or put takes_null = false in the manifest"),
        Cause("sigsegv", "Ends with SIGSEGV", "run the kernel under a sanitizer"),
        Cause("sigbus", "Ends with SIGBUS", "run the kernel under a sanitizer"),
        Cause(
            "sigill", "Ends with SIGILL", "label the build with its ISA to get a CPU check, or compile it for this CPU"
        ),
        Cause("sigfpe", "Ends with SIGFPE", "look for an integer division by zero"),
        Cause("sigabrt", "Ends with SIGABRT"),
        Cause("signal", "Ends with another signal"),
        Cause("exit", "Calls exit()"),
        Cause(
            "timeout",
            "Outlasts --timeout",
            "look for a loop that steps over its end; if the kernel is only slow, raise --timeout",
        ),
        Cause(
            "memory",
            "Allocates more than the limit on memory",
            "free what the kernel allocates; if it needs that much, set PARITY_KERNEL_MEMORY to more MiB",
        ),
        Cause("exception", "Is a Python function that raises"),
    ],
    "Not compared": [
        Cause("no-reference", "Has a case with no dump and no proved order. Use --llama"),
        Cause("libm-differs", "Runs on another libm than the reference's, or the dump lacks a probe of it"),
        Cause("symbol-absent", "Is not in this build"),
        Cause("cannot-run-here", "Needs a CPU or an instruction that this machine lacks"),
        Cause("cannot-call", "Lacks its pack or size function, or takes a struct in WebAssembly"),
        Cause("cannot-take-node", "Has no roles for a node of a replay"),
    ],
}
FIXES = {cause.slug: cause.fix for causes in CAUSES.values() for cause in causes}


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    detail: str
    fix: str | None = None  # where the usual one does not fit
    is_partial: bool = False  # it tells what goes wrong, and the sizes and settings that this needs would tell more

    def __post_init__(self) -> None:
        assert self.cause in FIXES, self.cause
