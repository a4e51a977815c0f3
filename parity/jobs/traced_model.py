"""Opens a trace with the model that it was recorded from."""

from pathlib import Path

from parity.errors import ParityError
from parity.inputs.gguf_reader import GgufFile
from parity.inputs.model import open_model
from parity.locate import FIXTURES
from parity.trace.file import Trace, open_trace

FIXTURE_TRACE, FIXTURE_MODEL = FIXTURES / "trace.gguf", FIXTURES / "model.gguf"


def open_traced(path: Path | None, model_name: str | Path | None) -> tuple[Trace, GgufFile]:
    """Opens a trace and its model, and checks that they belong together. Each defaults to the fixture."""
    trace = open_trace(path or FIXTURE_TRACE)
    model = open_model(model_name or FIXTURE_MODEL)
    try:
        trace.check_model(model)
    except ParityError:
        if model_name:
            raise
        raise ParityError(f"{trace.path} is a trace of {trace.model_name}; name that file with --model") from None
    return trace, model
