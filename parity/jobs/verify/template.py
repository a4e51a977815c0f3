"""Stage 3: both chat templates are rendered by transformers, and the text is then tokenized."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from gguf import Keys

from parity.inputs.gguf_reader import GgufFile
from parity.jobs.verify.corpus import conversations
from parity.jobs.verify.results import Finding, StageReport
from parity.jobs.verify.tokenizer import Tokenizers
from parity.words import counted

KEY = Keys.Tokenizer.CHAT_TEMPLATE
DEFAULT = "default"
SHOWN_BEFORE, SHOWN_AFTER = 16, 40  # characters around the first difference


def check_template(report: StageReport, tokenizers: Tokenizers, are_alike: bool) -> None:
    """`are_alike` says that no difference between the tokenizers is known, so that one in a conversation is news."""
    tokenizer = tokenizers.checkpoint.tokenizer
    written = tokenizer.chat_template or {}
    originals: Mapping[str, str] = {DEFAULT: written} if isinstance(written, str) else written
    converted = _templates_of(tokenizers.model)
    if not originals:
        report.otherwise, report.summary = "not applicable", "the checkpoint has no chat template"
        if converted:
            report.findings.append(Finding("template", "the GGUF has a chat template, and the checkpoint none", KEY))
        return
    texts = []
    for name, original in originals.items():
        key = KEY if name == DEFAULT else f"{KEY}.{name}"
        if name not in converted:
            report.findings.append(Finding("template", f"the GGUF lacks the checkpoint's {name} chat template", key))
            continue
        differences = []
        for title, arguments in conversations():
            got, want = (_rendered(tokenizer, template, arguments) for template in (converted[name], original))
            if isinstance(want, str):
                texts.append(want)
                if got != want:
                    differences.append(f"for {title}, {_difference(got, want)}")
        if differences:
            report.findings.append(Finding("template", differences[0], key))
        elif converted[name] != original:
            detail = f"{key} renders these conversations alike, but {_difference(converted[name], original, 'has')}"
            report.approximate.append(Finding("template", detail, key))
    report.summary = counted(len(texts), "conversation")
    if not texts and not report.findings:
        report.gaps.append("The checkpoint's chat template refuses every conversation, so it was not checked.")
    if are_alike:
        for text in tokenizers.shrunk(tokenizers.differing(texts)[:1]):
            report.findings.append(Finding("template", f"in a conversation, {tokenizers.describe(text)}", text=text))


def _templates_of(model: GgufFile) -> dict[str, str]:
    named = {key.removeprefix(f"{KEY}."): model.metadata[key] for key in model.metadata if key.startswith(f"{KEY}.")}
    return named | ({DEFAULT: model.metadata[KEY]} if model.metadata.get(KEY) else {})


def _rendered(tokenizer: Any, template: str, arguments: Mapping[str, Any]) -> str | Exception:
    """transformers renders in Jinja's sandbox. A template may refuse a conversation, as one with a system prompt."""
    try:
        return str(tokenizer.apply_chat_template(chat_template=template, tokenize=False, **arguments))
    except Exception as error:
        return error


def _difference(got: str | Exception, want: str, verb: str = "gives") -> str:
    if isinstance(got, Exception):
        return f"the GGUF's template fails ({got}), and the checkpoint's does not"
    at = next(at for at, (ours, theirs) in enumerate(zip_longest(got, want)) if ours != theirs)
    shown = slice(max(at - SHOWN_BEFORE, 0), at + SHOWN_AFTER)
    return f"at character {at} the GGUF's template {verb} {got[shown]!r}, and the checkpoint's {want[shown]!r}"
