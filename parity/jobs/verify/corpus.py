"""Texts on which tokenizers tend to differ, and conversations on which chat templates do."""

from collections.abc import Iterator
from typing import Any

PROSE = (
    "The lighthouse keeper climbed the stairs at dusk, as he had done every evening for thirty years. From the top he "
    "could see the fishing boats coming home, and behind them a line of dark clouds. He lit the lamp, wrote the time "
    "in his book, and sat down to wait for the storm. In 1874 the same wind had driven two ships onto the rocks, and "
    "nobody in the village had forgotten it. His daughter, who studied mathematics in the city, once asked him why he "
    "stayed. He said that the sea was never the same on two days, and that somebody had to watch it."
)

TEXTS = (
    PROSE,
    "Hello world",
    " Hello, World!",
    "I'm sure it's John's; we've won, they'll go, you'd see, DON'T, I'M, she'S, rock 'n' roll",
    'He said: "wait..." (really?!) -- yes/no; [1] {2} <3> a_b a-b a.b @me #tag 50% $5 ~x ^y |z| \\n',
    "\u201cQuoted\u201d \u2018text\u2019 it\u2019s \u2013 and \u2014 so\u2026 \u00a9 \u20ac9 \u00b15 \u00bfQu\u00e9?",
    "camelCase PascalCase snake_case SHOUTING iPhone15 HTTPServer McDonald",
    "https://example.org/a/b.html?x=1&y=%20#top name@example.org C:\\Users\\me /usr/bin",
    "def f(x):\n    if x >= 10:\n        return x ** 2  # square\n\n\treturn None\n",
    'for (int i = 0; i < n; ++i) {\r\n\tprintf("%d\\n", a[i]->b);\r\n}\r\n',
    '<div class="a">x</div> {"k": [1, 2.5e-3, null]} SELECT * FROM t; === !== ```\n# Title\n',
    "1 12 123 1234 12345 123456 1234567 12345678 123456789012",
    "3.14159 1,000,000 -42 +7 0x1F 1e10 2024-02-29 12:30 v1.2.3 a1b22c333 007",
    "\u0663\u0664\u0665 \u0967\u0968\u0969 \u00bd x\u00b2 \u2167",
    " ",
    "  ",
    "\n",
    "\n\n\n",
    "\t",
    "a  b   c    d        e                f ",
    "a \nb\n c \n d\n\n e\t\tf \t g\r\nh.\n\ni!\n",
    "  1   2\n  3\t4",
    "no\u00a0break thin\u2009space wide\u3000space zero\u200bwidth soft\u00adhyphen",
    "Gr\u00f6\u00dfe \u00c4pfel, d\u00e9j\u00e0 l'\u00e9t\u00e9, ma\u00f1ana, \u0141\u00f3d\u017a, \u0130stanbul",
    "Ti\u1ebfng Vi\u1ec7t r\u1ea5t \u0111\u1eb9p",
    "cafe\u0301 n\u0303 \ufb01ne \uff21\uff22\uff11",
    "\u041f\u0440\u0438\u0432\u0435\u0442, \u043c\u0438\u0440! \u0419\u043e\u0434",
    "\u039a\u03b1\u03bb\u03b7\u03bc\u03ad\u03c1\u03b1 \u03ba\u03cc\u03c3\u03bc\u03b5",
    "你好世界。我有3个苹果和abc",
    "今日はいい天気ですね。カタカナ、ひらがな",
    "안녕하세요 세계",
    "مرحبا بالعالم",
    "שלום עולם",
    "नमस्ते दुनिया",
    "สวัสดีชาวโลก",
    "வணக்கம் ሰላም გამარჯობა",
    "\U0001f642 ok\U0001f680\U0001f680 \u2705 \U0001f44d\U0001f3fd \u2764\ufe0f",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1eb\U0001f1f7 \U0001d400 \u2211\u221e\u2192",
)

_SYSTEM = {"role": "system", "content": "Answer briefly."}
_QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
_TURNS = [
    {"role": "user", "content": " Hello!\n"},
    {"role": "assistant", "content": "<think>\nA greeting.\n</think>\n\nHi. "},
    _QUESTION,
]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
_TOOL_TURNS = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "4 degrees"},
]
_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Its name"}},
    "required": ["city"],
}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks up", "parameters": _PARAMETERS}}]


def conversations() -> Iterator[tuple[str, dict[str, Any]]]:
    """Descriptions, each with its arguments for `apply_chat_template`. The simplest come first."""
    kinds: dict[str, dict[str, Any]] = {
        "one question": {"conversation": [_QUESTION]},
        "several turns": {"conversation": _TURNS},
        "an answered question": {"conversation": [_QUESTION, {"role": "assistant", "content": "Cold."}]},
        "a question without thinking": {"conversation": [_QUESTION], "enable_thinking": False},
        "a question with thinking": {"conversation": [_QUESTION], "enable_thinking": True},
        "a question with tools": {"conversation": [_QUESTION], "tools": _TOOLS},
        "a tool call": {"conversation": _TOOL_TURNS, "tools": _TOOLS},
    }
    for name, arguments in kinds.items():
        with_system = arguments | {"conversation": [_SYSTEM, *arguments["conversation"]]}
        for title, each in ((name, arguments), (f"a system prompt and {name}", with_system)):
            yield title, each
            yield f"{title}, with a generation prompt", each | {"add_generation_prompt": True}
