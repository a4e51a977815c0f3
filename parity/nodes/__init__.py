"""The ops of ggml's nodes. Each `NodeOp` in a module of this package is found by its name."""

from importlib import import_module
from pkgutil import iter_modules

from parity.nodes.op import NodeOp

NODE_OPS: dict[str, NodeOp] = {
    op.name: op
    for module in iter_modules(__path__)
    for op in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(op, NodeOp)
}
