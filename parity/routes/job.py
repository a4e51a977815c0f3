"""The worker's part of a check of whole graphs: it runs the routes, compares their logits, and sends nodes to judge."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from parity.errors import ParityError
from parity.inputs.noise import Noise
from parity.native.process import Send
from parity.routes.catalog import ROUTES_BY_KIND
from parity.routes.plans import Plan
from parity.routes.session import MOST_TOKENS, CallFailed, Logits, Route, Session
from parity.trace.libllama import Installation, Libllama, Model, known_api
from parity.trace.options import Options
from parity.trace.sampler import Running, Sampler, Stepper

FORBIDDEN_LOGIT = -1e30  # some models rule tokens out with -infinity, or with the lowest float
Run = Callable[[int], Logits]  # gives the logits for the texts of this number
Errors = dict[tuple[int, int], float]  # relative, by the number of a text and of a token in it


@dataclass(frozen=True)
class Started:
    """What follows is of this route of this file, or of loading the file if there is no route."""

    plan: Plan
    route: Route | None = None


@dataclass(frozen=True)
class Ran:
    is_node_by_node: bool
    digest: str  # of the logits


@dataclass(frozen=True)
class Skipped:
    why: str


@dataclass(frozen=True)
class Refused:
    """A call of libllama returned an error."""

    what: str


@dataclass(frozen=True)
class Disagreement:
    errors: Errors  # of the tokens that are beyond the tolerance
    tolerance: float
    other_route: Route | None = None  # none where the same route differs between whole graphs and single nodes
    fused: tuple[Running, ...] = ()  # in that case, the fewest nodes that show it when they run together


@dataclass(frozen=True)
class Finished:
    """All the files of a model have run."""


@known_api()
def run_models(
    send: Send, files: Installation, device: str | None, models: Sequence[Sequence[Plan]], seed: int
) -> None:
    """Runs each file of each model. The receiver is to stop at a fault, and start another worker for what is left."""
    llama = Libllama(files, backend=device)
    for plans in models:
        for plan in plans:
            send(Started(plan))
            try:
                model = Model(llama, plan.path, Options(repack=True))
            except ParityError:
                send(Skipped("this llama.cpp cannot load the model"))
                continue
            with closing(model):
                _FileRuns(llama, model, plan, send, seed).run_all()
        send(Finished())


def _relative_errors(got: Logits, want: Logits) -> Errors:
    """For each token that both have. A value that is not finite makes the error infinite."""
    errors = {}
    with np.errstate(all="ignore"):
        for token in sorted(got.keys() & want.keys()):
            counts = ~((want[token] < FORBIDDEN_LOGIT) & (got[token] < FORBIDDEN_LOGIT))
            wide = want[token][counts].astype(np.float64)
            error = float(np.linalg.norm(got[token][counts] - wide) / np.linalg.norm(wide))
            errors[token] = error if np.isfinite(error) else np.inf
    return errors


def _digest(logits: Mapping[Any, np.ndarray]) -> str:
    return hashlib.sha256(b"".join(values.tobytes() for values in logits.values())).hexdigest()[:16]


class _FileRuns:
    """The routes of one loaded file."""

    def __init__(self, llama: Libllama, model: Model, plan: Plan, send: Send, seed: int) -> None:
        self._llama, self._model, self._plan, self._send, self._seed = llama, model, plan, send, seed
        self._sampler = Sampler(llama, send, plan.weights)
        self._references: list[tuple[Route, Run]] = []  # the first routes that gave each token's logits

    def run_all(self) -> None:
        for route in self._plan.routes or ROUTES_BY_KIND[self._model.kind]:
            self._send(Started(self._plan, route))
            try:
                with known_api():
                    self._check(route)
            except ParityError as why:
                self._send(Skipped(str(why).partition(";")[0]))  # the advice that follows is for `parity trace`
            except CallFailed as failure:
                self._send(Refused(str(failure)))

    def _check(self, route: Route) -> None:
        node_by_node = cache(partial(self._node_by_node, route))
        in_whole_graphs = cache(partial(self._logits, route, None))
        run = node_by_node if self._plan.is_judged else in_whole_graphs
        self._send(Ran(self._plan.is_judged, _digest(run(0))))
        self._hold_to_references(route, run)
        if route.checks_fusions:
            other_run = in_whole_graphs if self._plan.is_judged else node_by_node
            self._send(Ran(not self._plan.is_judged, _digest(other_run(0))))
            if errors := self._beyond_tolerance(route, in_whole_graphs, node_by_node):
                fused = self._fewest_fused(route, node_by_node(0), errors)
                self._send(Disagreement(errors, self._plan.tolerances[route.cache_type], fused=fused))

    def _hold_to_references(self, route: Route, run: Run) -> None:
        references = self._references if route.is_compared else []
        # A route that has no other to be held to must still give finite logits.
        for other_route, reference in references or [(route, run)]:
            if errors := self._beyond_tolerance(route, run, reference):
                for suspect in dict.fromkeys((other_route, route)):  # a node that was not sampled may be at fault
                    self._send(Started(self._plan, suspect))
                    self._sampled(suspect, Sampler(self._llama, self._send, self._plan.weights, takes_all=True))
                self._send(Disagreement(errors, self._plan.tolerances[route.cache_type], other_route))
        known_tokens = {token for _, reference in references for token in reference(0)}
        if route.is_compared and run(0).keys() - known_tokens:
            self._references.append((route, run))

    def _beyond_tolerance(self, route: Route, run: Run, reference: Run) -> Errors:
        """The errors, with the first texts, of the tokens that are too far off with every text that the plan allows."""
        tolerance, first = self._plan.tolerances[route.cache_type], _relative_errors(run(0), reference(0))
        off = {token: error for token, error in first.items() if error > tolerance}
        for prompt in range(1, self._plan.prompts):
            if not off or np.inf in off.values():
                break
            errors = _relative_errors(run(prompt), reference(prompt))
            off = {token: error for token, error in off.items() if errors[token] > tolerance}
        return off

    def _fewest_fused(self, route: Route, want: Logits, errors: Errors) -> tuple[Running, ...]:
        """The shortest run of nodes that, handed to the backend together, puts one of these tokens off."""
        tolerance = self._plan.tolerances[route.cache_type]

        def is_off(start: int, stop: int) -> bool:
            stepper = Stepper(self._llama, range(start, stop))
            found = _relative_errors(self._logits(route, stepper.callback, 0), want)
            return any(found[token] > tolerance for token in errors)

        self._logits(route, (counter := Stepper(self._llama)).callback, 0)
        count = len(counter.nodes)
        if is_off(0, 0) or not is_off(0, count):  # the runs differ for another reason, such as a race
            return ()
        stop = bisect_left(range(count), True, key=lambda stop: is_off(0, stop))
        start = bisect_left(range(stop), True, key=lambda start: not is_off(start, stop)) - 1
        return tuple(counter.nodes[start:stop])

    def _node_by_node(self, route: Route, prompt: int) -> Logits:
        if self._plan.is_judged and prompt == 0:
            return self._sampled(route, self._sampler)
        return self._logits(route, Stepper(self._llama).callback, prompt)

    def _sampled(self, route: Route, sampler: Sampler) -> Logits:
        logits = self._logits(route, sampler.callback, 0)
        sampler.end_step()
        return logits

    def _logits(self, route: Route, callback: Any, prompt: int) -> Logits:
        noise = Noise(f"prompt {prompt} {self._seed}")
        texts = noise.integers(0, self._model.vocab_size - 1, 2, MOST_TOKENS).tolist()
        with closing(Session(self._llama, self._model, route, texts, callback)) as session:
            route.drive(session)
        return session.logits
