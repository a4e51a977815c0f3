"""Casts that no model here has, against nodes that the real ggml computes."""

import numpy as np
import pytest

from parity.arrays import as_bytes
from parity.formats import by_id, by_name, encode_activations
from parity.inputs.noise import Noise
from parity.jobs.replay.numpy_stand_in import NumpyOrders
from parity.trace.formulas import is_move
from parity.trace.graph import Node, Storage, Tensor, byte_shape
from parity.trace.libllama import Libllama, locate
from parity.trace.lowering import cases_of, node_data
from parity.trace.memory import Memory
from parity.trace.record import in_worker

# A builder and its arguments, in which a tuple is a tensor's type and shape.
CASTS = {f"{a} to {b}": ("cast", (a, 1, 2, 3, 64), by_name(b).id) for a, b in [
    ("F32", "F16"), ("F32", "BF16"), ("F32", "Q8_0"), ("F16", "F32"), ("Q8_0", "F32"), ("F16", "BF16")
]}  # fmt: skip


def compute_nodes(send, folder):
    """Runs in the worker."""
    llama, noise = Libllama(locate(folder)), Noise("moves")
    ffi, ggml = llama.ffi, llama.base
    context = ggml.ggml_init({"mem_size": 1 << 24, "mem_buffer": ffi.NULL, "no_alloc": False})

    def content(live):
        return np.frombuffer(ffi.buffer(live.data, ggml.ggml_nbytes(live)), np.uint8)

    def random_tensor(kind, *shape):
        live = ggml.ggml_new_tensor_4d(context, by_name(kind).id, *shape[::-1])
        content(live)[:] = as_bytes(encode_activations(by_name(kind), noise.floats(1, np.prod(shape)))).ravel()
        return live

    def described(live):
        storage = Storage(0, "input", "", len(content(live)), content(live).copy())
        return Tensor("", by_id(live.type).name, tuple(live.ne)[::-1], tuple(live.nb)[::-1], storage, 0)

    for name, (builder, *arguments) in CASTS.items():
        arguments = [random_tensor(*it) if isinstance(it, tuple) else it for it in arguments]
        live, graph = getattr(ggml, f"ggml_{builder}")(context, *arguments), ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, live)
        llama._cpu.ggml_graph_compute_with_ctx(context, graph, 1)
        sources, output = tuple(described(it) for it in live.src if it and it != live), described(live)
        data = output.storage.data.reshape(byte_shape(output.shape, output.format))
        send((name, Node(name, llama.text(ggml.ggml_op_desc(live)), tuple(live.op_params), 0, sources, output, data)))


@pytest.fixture(scope="module", params=["pinned_llama", "conda_llama"])
def nodes(request):
    return dict(in_worker(60, compute_nodes, request.getfixturevalue(request.param)))


def test_casts_are_lowered_to_quantizers_and_dequantizers(nodes):
    for node in nodes.values():
        (case,) = cases_of(node, Memory(), "")
        output = NumpyOrders().of(case).run(case).output
        assert not is_move(node)
        assert np.array_equal(node_data(node, [case], [output]), node.data), node.label
