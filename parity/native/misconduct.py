"""Words for what a call left behind. The bits are those of `calls/calls.h`."""

FLOAT_MODES = {1: "flush-to-zero on", 2: "another rounding direction", 3: "flush-to-zero on, and another rounding"}
CALLEE_SAVED = {
    "x86_64": ("rbx", "rbp", "r12", "r13", "r14", "r15"),
    "aarch64": (*(f"x{number}" for number in range(19, 30)), *(f"d{number}" for number in range(8, 16))),
    "riscv64": tuple(f"{bank}{number}" for bank in ("s", "fs") for number in range(12)),
}
LEFT_STATES = {
    1 << 24: "left MMX state on (no emms)",
    1 << 25: "left values on the x87 stack",
    1 << 26: "left the direction flag set",
}


def describe_broken_conventions(bits: int, arch: str) -> str:
    registers = [name for index, name in enumerate(CALLEE_SAVED[arch]) if bits >> index & 1]
    deeds = [deed for bit, deed in LEFT_STATES.items() if bits & bit]
    if registers:
        noun = "register" if len(registers) == 1 else "registers"
        deeds.insert(0, f"changed the callee-saved {noun} {', '.join(registers)}")
    return " and ".join(deeds)
