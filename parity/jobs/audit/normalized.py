"""Most engines scale an embedding to unit length, which llama.cpp does outside its graph."""

from dataclasses import replace

import numpy as np

from parity.formats import F32
from parity.jobs.audit.array_rows import SavedSequence
from parity.samples.make import dense_tensor
from parity.trace.graph import Node, Step, shape_only

UNIT_LENGTH_ERROR = 0.01  # bfloat16 leaves up to 0.004
NAME = "result_normalized"


def with_normalization(step: Step, saved: SavedSequence) -> Step:
    """The step with an L2_NORM after its embeddings, if an array of their width has rows of unit length."""
    result = step.output_node
    if step.output_kind != "embeddings" or result is None or result.output.shape[-1] == 1:
        return step
    shape = result.output.shape
    alike = (array.load() for array in saved.arrays if np.prod(array.shape) == np.prod(shape))
    lengths = (np.linalg.norm(np.reshape(values, shape).astype(np.float32), axis=-1) for values in alike)
    if not any((np.abs(each - 1) < UNIT_LENGTH_ERROR).all() for each in lengths):
        return step
    output, no_params = dense_tensor(NAME, shape, F32), (0,) * len(result.params)
    node = Node(NAME, "L2_NORM", no_params, None, (result.output,), output, shape_only(shape, F32))
    return replace(step, nodes=(*step.nodes, node), output_label=NAME)
