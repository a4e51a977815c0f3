"""Stage 1: the special tokens, the tokens that end generation, and the BOS and EOS rules."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gguf import Keys, TokenType

from parity.inputs.gguf_reader import GgufFile
from parity.jobs.verify.checkpoint import Checkpoint
from parity.jobs.verify.in_llama import Vocabulary, added_around
from parity.jobs.verify.keys import full_name
from parity.jobs.verify.results import Finding, StageReport
from parity.words import counted, some_of

KEYS = Keys.Tokenizer
# For each key, transformers' names for the token. llama.cpp takes an encoder's CLS and SEP as its BOS and EOS.
SPECIAL_TOKENS = {
    KEYS.BOS_ID: ("bos", "cls"),
    KEYS.EOS_ID: ("eos", "sep"),
    KEYS.UNK_ID: ("unk",),
    KEYS.SEP_ID: ("sep",),
    KEYS.PAD_ID: ("pad",),
    KEYS.MASK_ID: ("mask",),
}
FURTHER_ENDS = (KEYS.EOT_ID, KEYS.EOM_ID)
# llama.cpp's converter makes control tokens of these, whatever the checkpoint says.
LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<(unused.*|pad|mask|2mass)>|\[@BOS@\]")


def check_metadata(report: StageReport, model: GgufFile, vocabulary: Vocabulary, checkpoint: Checkpoint) -> None:
    tokens = _SpecialTokens(model, vocabulary, checkpoint)
    report.findings += [*tokens.wrong_ids(), *tokens.wrong_ends(), *tokens.wrong_rules(), *tokens.wrong_types()]
    report.approximate += tokens.deliberate_differences()
    ends = counted(len(vocabulary.ends_generation), "end-of-generation token")
    report.summary = f"the special tokens, {ends}, and the BOS and EOS rules"


def _ids(value: object) -> set[int]:
    """A configuration gives one id, a list of them, or none."""
    return {each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int) and each >= 0}


@dataclass(frozen=True)
class _SpecialTokens:
    model: GgufFile
    vocabulary: Vocabulary
    checkpoint: Checkpoint

    def _shown(self, ids: Iterable[int]) -> str:
        pieces = self.model.metadata.get(KEYS.LIST, ())
        return some_of(f"{at} ({pieces[at]!r})" if 0 <= at < len(pieces) else str(at) for at in ids) or "no token"

    def _stated(self, role: str) -> set[int]:
        """The ids that any of the checkpoint's files gives this role. They often disagree."""
        name, checkpoint = f"{role}_token_id", self.checkpoint
        generation = checkpoint.read_json("generation_config.json") or {}
        stated = getattr(checkpoint.tokenizer, name, None), checkpoint.settings.get(name), generation.get(name)
        return set().union(*map(_ids, stated))

    @property
    def _ends(self) -> set[int]:
        """The tokens at which the original stops: those that `generate` takes, and the tokenizer's own."""
        generation = self.checkpoint.read_json("generation_config.json") or {}
        of_generate = _ids(generation.get("eos_token_id")) or _ids(self.checkpoint.settings.get("eos_token_id"))
        return of_generate | _ids(self.checkpoint.tokenizer.eos_token_id)

    def wrong_ids(self) -> Iterator[Finding]:
        in_effect = {KEYS.BOS_ID: self.vocabulary.bos, KEYS.EOS_ID: self.vocabulary.eos}
        for key, roles in SPECIAL_TOKENS.items():
            token, stated = in_effect.get(key, self.model.metadata.get(key)), set().union(*map(self._stated, roles))
            if token is not None and stated and token not in stated:
                has = f"llama.cpp's {roles[0].upper()} is {self._shown([token])}"
                yield Finding("metadata", f"{has}, and the checkpoint's is {self._shown(sorted(stated))}", key)

    def wrong_ends(self) -> Iterator[Finding]:
        if missing := sorted(self._ends - self.vocabulary.ends_generation):
            detail = f"the original stops generating at {self._shown(missing)}, and llama.cpp does not"
            yield Finding("metadata", detail, KEYS.EOT_ID if self.vocabulary.eos in self._ends else KEYS.EOS_ID)
        for key in FURTHER_ENDS:
            if (token := self.model.metadata.get(key)) is not None and token not in self._stated("eos"):
                yield Finding("metadata", f"llama.cpp stops at {self._shown([token])}, and the original does not", key)

    def wrong_rules(self) -> Iterator[Finding]:
        encode = self.checkpoint.tokenizer.encode
        before, after = added_around(encode("a", add_special_tokens=False), encode("a"))
        for key, id_key, place, got, want in (
            (KEYS.ADD_BOS, KEYS.BOS_ID, "before", self.vocabulary.added_before, before),
            (KEYS.ADD_EOS, KEYS.EOS_ID, "after", self.vocabulary.added_after, after),
        ):
            if got != want:
                detail = f"llama.cpp puts {self._shown(got)} {place} a text, and the checkpoint {self._shown(want)}"
                yield Finding("metadata", detail, id_key if len(got) == len(want) else key)

    def _of_type(self, *types: TokenType) -> set[int]:
        return {token for token, kind in enumerate(self.model.metadata.get(KEYS.TOKEN_TYPE, ())) if kind in types}

    @property
    def _special(self) -> set[int]:
        return {token for token, added in self.checkpoint.tokenizer.added_tokens_decoder.items() if added.special}

    def wrong_types(self) -> Iterator[Finding]:
        """llama.cpp leaves a control token out of its output, and does not take a user's text for one."""
        tokenizer = self.checkpoint.tokenizer
        ordinary = self._special & self._of_type(TokenType.NORMAL, TokenType.UNUSED)
        visible = set(tokenizer.all_special_ids) & self._special & self._of_type(TokenType.USER_DEFINED)
        if not_control := sorted(ordinary | visible):
            detail = f"{self._shown(not_control)}: special in the checkpoint, but not of the type CONTROL"
            yield Finding("metadata", detail, KEYS.TOKEN_TYPE)
        plain = set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder) - set(tokenizer.all_special_ids)
        added = tokenizer.added_tokens_decoder
        printed = {token for token in added.keys() - self._special if not LOOKS_SPECIAL.fullmatch(added[token].content)}
        printed -= {*tokenizer.all_special_ids, *self._ends}
        if hidden := sorted((plain | printed) & self._of_type(TokenType.CONTROL, TokenType.UNUSED)):
            detail = f"{self._shown(hidden)}: plain text in the checkpoint, but of a type that llama.cpp does not print"
            yield Finding("metadata", detail, KEYS.TOKEN_TYPE)
        is_byte_level = self.model.metadata.get(KEYS.MODEL) == "gpt2"
        if is_byte_level and (verbatim := sorted(plain & self._of_type(TokenType.USER_DEFINED))):
            detail = f"{self._shown(verbatim)}: an ordinary token in the checkpoint, but of the type USER_DEFINED"
            yield Finding("metadata", detail, KEYS.TOKEN_TYPE)

    def deliberate_differences(self) -> Iterator[Finding]:
        by_key = {self.vocabulary.eos, *(self.model.metadata.get(key) for key in FURTHER_ENDS)}
        generates = self.model.metadata.get(full_name(self.model, "attention.causal"), True)
        if generates and (by_spelling := sorted(self.vocabulary.ends_generation - self._stated("eos") - by_key)):
            yield Finding("metadata", f"llama.cpp also stops at {self._shown(by_spelling)}, by its spelling")
        named = set(self.checkpoint.tokenizer.all_special_ids)
        if printed := sorted((self._special - named) & self._of_type(TokenType.USER_DEFINED)):
            detail = f"llama.cpp prints {self._shown(printed)}, which the checkpoint counts as special"
            yield Finding("metadata", detail, KEYS.TOKEN_TYPE)
