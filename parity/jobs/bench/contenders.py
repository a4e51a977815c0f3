"""The sides of a whole model's benchmark: each is one build at one choice of settings."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from parity.jobs.bench.llama_client import LlamaClient, Run, Settings, Work
from parity.trace.libllama import Installation

# Which are fastest depends on the build, the types and the context, so a peer tries all. The defaults come first.
EVERY_SETTING = tuple(Settings(flash, repack) for flash, repack in product((True, False), repeat=2))
IN_THE_RUNNING = 0.85  # of the fastest peer's speed; slower settings get no more rounds


@dataclass(frozen=True)
class Side:
    """Tokens a second in each round, and the most memory in any."""

    prompt_rates: tuple[float, ...]
    decode_rates: tuple[float, ...]
    peak_bytes: int

    @property
    def prompt_rate(self) -> float:
        return statistics.median(self.prompt_rates)

    @property
    def decode_rate(self) -> float:
        return statistics.median(self.decode_rates)


@dataclass
class Contender:
    name: str
    client: LlamaClient
    files: Installation
    work: Work
    threads: int
    settings: Settings = field(default_factory=Settings)
    variables: Mapping[str, str] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)

    def take_turn(self) -> None:
        self.runs.append(self.client.run(self.work, self.files, self.threads, self.variables, self.settings))

    @property
    def side(self) -> Side:
        return Side(
            prompt_rates=tuple(self.work.prompt_tokens / run.prompt_seconds for run in self.runs),
            decode_rates=tuple(self.work.steps / run.step_seconds for run in self.runs),
            peak_bytes=max(run.peak_bytes for run in self.runs),
        )


def in_the_running(peers: Sequence[Contender]) -> list[Contender]:
    """Those that have not run yet, or else those that may still prove fastest on the prompt or in decoding."""
    if untried := [peer for peer in peers if not peer.runs]:
        return untried
    prompt_bar = IN_THE_RUNNING * max(peer.side.prompt_rate for peer in peers)
    decode_bar = IN_THE_RUNNING * max(peer.side.decode_rate for peer in peers)
    return [peer for peer in peers if peer.side.prompt_rate >= prompt_bar or peer.side.decode_rate >= decode_bar]
