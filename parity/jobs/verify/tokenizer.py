"""Stage 2: llama.cpp's tokens against the checkpoint's, with each difference shrunk to a short text."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from gguf import Keys, TokenType

from parity.inputs.gguf_reader import GgufFile
from parity.jobs.verify.checkpoint import Checkpoint, failing_as
from parity.jobs.verify.corpus import TEXTS
from parity.jobs.verify.in_llama import InLlama
from parity.jobs.verify.known_tokens import KNOWN_DIFFERENCES, KnownDifference
from parity.jobs.verify.results import Finding, StageReport
from parity.words import counted

KEYS = Keys.Tokenizer
ENDS = (KEYS.EOS_ID, KEYS.EOT_ID, KEYS.EOM_ID)
MAX_SHRUNK = 8  # texts of each source
WINDOW = 48  # characters; every part of a text this short is tried
SPECIAL_CONTEXTS = ("{}", "a{}b", "a {} b", "\n{}\n", "{0}{0}")
SPELLED_ALIKE = ("gpt2", "llama", "t5")  # the tokenizers whose tokens a GGUF spells as the checkpoint does
LOWERCASE, STRIP_ACCENTS = "tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"
Tokens = list[int]


@dataclass
class Tokenizers:
    """The two tokenizers. Asking llama.cpp starts a worker, so texts are asked about in batches."""

    llama: InLlama
    model: GgufFile
    checkpoint: Checkpoint
    differences: dict[str, tuple[Tokens, Tokens]] = field(default_factory=dict)  # llama.cpp's, then the checkpoint's
    explained: list[str] = field(default_factory=list)  # the texts that differ only in llama.cpp's known way
    # Ordinary tokens of both files that llama.cpp takes for an end of text, such as Qwen's </s>, by their spelling.
    promoted: dict[str, int] = field(default_factory=dict)
    split_at_promoted: list[str] = field(default_factory=list)  # the texts that differ only by those
    _asked: set[str] = field(default_factory=set)

    @property
    def known(self) -> KnownDifference | None:
        return KNOWN_DIFFERENCES.get(self.model.metadata.get(KEYS.MODEL, ""))

    @property
    def special(self) -> list[str]:
        return [token.content for token in self.checkpoint.tokenizer.added_tokens_decoder.values()]

    def differing(self, texts: Iterable[str]) -> list[str]:
        """Those that the two tokenize differently, other than in the known way."""
        texts = list(dict.fromkeys(texts))
        if new := [text for text in texts if text not in self._asked]:
            pairs = zip(self._in_llama(new), self._in_checkpoint(new), strict=True)
            found = {text: pair for text, pair in zip(new, pairs, strict=True) if pair[0] != pair[1]}
            for text in [text for text in found if any(piece in text for piece in self.promoted)]:
                if found[text][0] == self._with_promoted(text):
                    self.split_at_promoted.append(text)
                    del found[text]
            explained = self._explained(found)
            self.explained += explained
            self.differences |= {text: found[text] for text in found.keys() - explained}
            self._asked.update(new)
        return [text for text in texts if text in self.differences]

    def _in_llama(self, texts: Sequence[str]) -> list[Tokens]:
        return self.llama.tokenize(self.model.path, texts)

    def _in_checkpoint(self, texts: Sequence[str]) -> list[Tokens]:
        with failing_as("the checkpoint's tokenizer fails"):
            return list(self.checkpoint.tokenizer(texts, add_special_tokens=False)["input_ids"])

    def note_promoted(self, ends_generation: Iterable[int]) -> None:
        metadata, added = self.model.metadata, self.checkpoint.tokenizer.added_tokens_decoder
        types, by_key = metadata.get(KEYS.TOKEN_TYPE, ()), [metadata.get(key) for key in ENDS]
        for token in ends_generation:
            if token < len(types) and types[token] == TokenType.NORMAL and token not in added and token not in by_key:
                self.promoted[metadata[KEYS.LIST][token]] = token

    def _with_promoted(self, text: str) -> Tokens:
        """The checkpoint's tokens, if it took the promoted tokens for special ones too."""
        parts = re.split(f"({'|'.join(map(re.escape, self.promoted))})", text)
        tokens = self._in_checkpoint(parts)
        tokens[1::2] = [[self.promoted[part]] for part in parts[1::2]]
        return [token for each in tokens for token in each]

    def _explained(self, found: Mapping[str, tuple[Tokens, Tokens]]) -> list[str]:
        if not (known := self.known):
            return []
        special = self.special
        rewritten = {text: other for text in found if (other := known.rewrite(text, special)) != text}
        if not rewritten:
            return []
        tokens = (self._in_checkpoint if known.is_by_llama else self._in_llama)(list(rewritten.values()))
        side = 0 if known.is_by_llama else 1
        return [text for text, each in zip(rewritten, tokens, strict=True) if each == found[text][side]]

    def shrunk(self, texts: Sequence[str]) -> list[str]:
        """For each text that differs, a shortest one that still does, made by leaving characters out."""
        while True:
            options = [list(_shorter_texts(text)) for text in texts]
            self.differing(option for each in options for option in each)
            shorter = [
                min((option for option in each if option in self.differences), key=len, default=text)
                for text, each in zip(texts, options, strict=True)
            ]
            if shorter == texts:
                return shorter
            texts = list(dict.fromkeys(shorter))

    def describe(self, text: str) -> str:
        got, want = self.differences[text]
        pieces, original = self.model.metadata[KEYS.LIST], self.checkpoint.tokenizer.convert_ids_to_tokens(want)
        in_llama = _shown(got, [pieces[token] for token in got])
        return f"{text!r} is {in_llama} in llama.cpp, and {_shown(want, original)} in the checkpoint"


def _shown(tokens: Tokens, pieces: Sequence[str]) -> str:
    return "[" + ", ".join(f"{token} {piece!r}" for token, piece in zip(tokens, pieces, strict=True)) + "]"


def _shorter_texts(text: str) -> Iterator[str]:
    length = len(text)
    if length <= WINDOW:
        yield from (text[start:end] for start in range(length) for end in range(start + 1, length + 1))
        yield from (text[:at] + text[at + 1 :] for at in range(length))
    else:
        yield from (text[start : start + WINDOW] for start in range(0, length, WINDOW // 2))
        yield from (text[: length * 3 // 4], text[length // 4 :])


def _token_texts(tokenizer: Any) -> list[str]:
    """The text of every token, so that one wrong entry or merge shows. A part of a character is no text."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], clean_up_tokenization_spaces=False)
    return [text for text in texts if text and "\ufffd" not in text]


def check_tokenizer(report: StageReport, tokenizers: Tokenizers, own_texts: Sequence[str]) -> None:
    tokenizer = tokenizers.checkpoint.tokenizer
    around_special = [context.format(token) for context in SPECIAL_CONTEXTS for token in tokenizers.special]
    sources = [own_texts, TEXTS, around_special, _token_texts(tokenizer)]
    texts = [text for source in sources for text in source]
    differing = tokenizers.differing(texts)
    report.summary = f"{counted(len(set(texts)), 'text')}, among them each token's own"
    if differing:
        report.summary += f"; {len(differing):,} differ"
    if (known := tokenizers.known) and (explained := tokenizers.explained):
        detail = f"{known.detail}, which changes {counted(len(explained), 'text')}, such as {min(explained, key=len)!r}"
        size = len(explained) / len(set(texts))
        report.approximate.append(Finding("tokenizer", detail, text=min(explained, key=len), size=size))
    if split := tokenizers.split_at_promoted:
        shortest = min(split, key=len)
        detail = f"llama.cpp takes the text {shortest!r} for a special token, by its spelling"
        report.approximate.append(Finding("tokenizer", detail, text=shortest, size=len(split) / len(set(texts))))
    chosen = [text for source in sources for text in tokenizers.differing(source)[:MAX_SHRUNK]]
    for text in tokenizers.shrunk(chosen):
        report.findings.append(
            Finding("tokenizer", tokenizers.describe(text), _likely_key(tokenizers, text), text=text)
        )
    if not report.findings:
        report.findings += _wrong_tables(tokenizers)


def _written_merges(checkpoint: Checkpoint) -> list[str] | None:
    """As a GGUF spells them."""
    written = (checkpoint.read_json("tokenizer.json") or {}).get("model", {}).get("merges")
    if written is None:
        return None
    return [
        each if isinstance(each, str) else " ".join(part.replace(" ", "\u0120") for part in each) for each in written
    ]


def _wrong_tables(tokenizers: Tokenizers) -> Iterator[Finding]:
    """Wrong entries that none of the texts reaches, such as that of a rare byte."""
    tokenizer, metadata = tokenizers.checkpoint.tokenizer, tokenizers.model.metadata
    pieces, added = metadata[KEYS.LIST], tokenizer.added_tokens_decoder
    for name, token in tokenizer.get_vocab().items() if metadata[KEYS.MODEL] in SPELLED_ALIKE else ():
        if token not in added and (piece := pieces[token] if token < len(pieces) else None) != name:
            detail = f"token {token} is {piece!r} in the GGUF, and {name!r} in the checkpoint"
            yield Finding("tokenizer", detail, KEYS.LIST)
            break
    if KEYS.MERGES in metadata and (merges := _written_merges(tokenizers.checkpoint)):
        for rank, (got, want) in enumerate(zip_longest(metadata[KEYS.MERGES], merges)):
            if got != want:
                detail = f"merge {rank:,} is {got!r} in the GGUF, and {want!r} in the checkpoint"
                yield Finding("tokenizer", detail, KEYS.MERGES)
                break


def _likely_key(tokenizers: Tokenizers, text: str) -> str | None:
    """The GGUF key that explains a difference, where the tokens show which one that is."""
    tokenizer, metadata = tokenizers.checkpoint.tokenizer, tokenizers.model.metadata
    got, want = tokenizers.differences[text]
    pieces, names = metadata[KEYS.LIST], tokenizer.convert_ids_to_tokens(want)
    if metadata[KEYS.MODEL] in SPELLED_ALIKE and [pieces[token] for token in want if token < len(pieces)] != names:
        return KEYS.LIST
    if (set(got) ^ set(want)) & (set(tokenizer.added_tokens_decoder) - {tokenizer.unk_token_id}):
        return KEYS.TOKEN_TYPE
    if metadata[KEYS.MODEL] == "bert":
        return _word_piece_key(tokenizers, text)
    spelled = "".join(pieces[token] for token in got)
    if spelled != "".join(names):
        return KEYS.ADD_PREFIX if spelled[1:] == "".join(names) or spelled == "".join(names)[1:] else None
    if KEYS.MERGES not in metadata:
        return KEYS.SCORES if KEYS.SCORES in metadata else None
    if (merges := _written_merges(tokenizers.checkpoint)) is None:
        return None
    return KEYS.PRE if merges == metadata[KEYS.MERGES] else KEYS.MERGES


def _word_piece_key(tokenizers: Tokenizers, text: str) -> str:
    unaccented = "".join(part for part in unicodedata.normalize("NFD", text) if unicodedata.category(part) != "Mn")
    for key, plain in ((LOWERCASE, text.lower()), (STRIP_ACCENTS, unaccented)):
        if not tokenizers.differing([plain]):
            return key
    return KEYS.LIST
