"""Says which parts of a run an audit did not check, and what to save so that it can."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from parity.formats import F32
from parity.jobs.audit.spans import Graph
from parity.trace.graph import Node
from parity.trace.omitted import OMITTED
from parity.words import listed, ranges, some_of


@dataclass(frozen=True)
class Coverage:
    graph: Graph
    checked: Collection[Node]  # the tensors that were judged tightly enough, and the nodes in their spans
    saved: Collection[Node]
    is_traced: bool  # otherwise the user knows neither the steps nor the names of the nodes

    @property
    def _results(self) -> list[Node]:
        """Steps that the audit cut itself end where the engine need have no logits, so those are not asked for."""
        results = sorted(self.graph.results, key=self.graph.order.__getitem__)
        if self.is_traced:
            return results
        first_saved = next((index for index, node in enumerate(results) if node in self.saved), 0)
        return results[first_saved:]

    def unchecked(self) -> list[Node]:
        """The nodes that the run's results depend on, and that no check reached."""
        if not self.graph.results:
            return []
        # With no recorded node to stop at, the span reaches all the way back to the run's inputs.
        asked_about = self.graph.span(self._results, recorded=()).nodes
        return [node for node in asked_about if node not in self.checked]

    def to_save(self) -> list[Node]:
        """The inputs that a filter left out, the output of each unchecked layer, and the results."""
        unchecked = self.unchecked()
        storages_read = {source.storage for node in unchecked for source in node.sources if source}
        inputs = [node for node in self.graph.order if node.op == OMITTED and node.output.storage in storages_read]
        savable = [node for node in unchecked if node.output.storage.kind == "node" and node.output.format is F32]
        layer_outputs = {(self.graph.step_of[node], node.layer): node for node in savable if node.layer is not None}
        wanted = {*inputs, *layer_outputs.values(), *(node for node in savable if node in self.graph.results)}
        return sorted(wanted - set(self.saved), key=self.graph.order.__getitem__)

    def gaps(self) -> Iterator[str]:
        if not (unchecked := self.unchecked()):
            return
        if not self.is_traced:
            yield f"Not checked: {self._parts(unchecked)}."
            if self.to_save():
                yield f"Save each layer's output for all the tokens, and the {self.graph.output_kind}."
            return
        steps = sorted({self.graph.step_of[node] for node in unchecked})
        yield f"Not checked: {self._parts(unchecked)}, in {ranges('step', steps)}."
        if labels := list(dict.fromkeys(node.label for node in self.to_save())):
            yield f"Save {some_of(labels)} for all the tokens of the trace."

    def _parts(self, unchecked: Sequence[Node]) -> str:
        layers = sorted({node.layer for node in unchecked if node.layer is not None})
        parts = [ranges("layer", layers)] if layers else []
        if any(node.layer is None and node in self.graph.results for node in unchecked):
            parts.append("the model's output, with the final norm and the head")
        return listed(parts) or some_of([node.label for node in unchecked])
