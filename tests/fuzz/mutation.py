"""Damage a sample a little, so that most of it still gets past the reader's first checks."""

import re

_TOKEN = re.compile(r'"[^"\n]*"|[\w.]+|.', re.DOTALL)
_HOSTILE = [
    *"\0\t\n\r\x1b\x85\u2028\ufeff\ud800\u0308²٣İ😀 \"'`#*-_|:,.=<>&\\/[]{}",
    *("", "0", "-1", "-0.0", "2.5", "1e-320", "1e308", "1e999", "nan", "NaN", "inf", "Infinity"),
    *(str(2**63 - 1), str(-(2**63) + 1), str(2**64), "9" * 400, "9" * 5000, "0x" + "f" * 5000),
    *("null", "true", '""', "[]", "{}", "[" * 2000, '{"a":' * 2000, "{a=" * 2000, "a." * 2000),
    *(r'"\ud800"', r'"\u0000"', r'"\u001b[2J"', r'"\U00110000"', "&#xd800;", "&#9999999;"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "0000-00-00", '"http://[:x"'),
    *("\n```\n", "\n---\n", "\n    ", "<!--", "-->", "/*", "*/", "//", '"""'),
    *("&a ", "*a", "!!int ", "<<: ", "? ", "\n- ", "\n%YAML 1.1\n", "\n...\n", "|9", "(", ")"),
]
_ENCODINGS = ["utf-8"] * 17 + ["utf-8-sig", "utf-16", "utf-32"]


def mutated(text, rng):
    """The bytes of a file with a few lines and tokens moved, repeated, dropped or replaced."""
    lines = text.splitlines(keepends=True) or [""]
    for _ in range(rng.randrange(4)):
        lines.insert(rng.randrange(len(lines)), rng.choice(lines))
        if rng.random() < 0.7:
            del lines[rng.randrange(len(lines))]
    tokens = _TOKEN.findall("".join(lines)) or [""]
    values = [at for at, token in enumerate(tokens) if len(token) > 1 or token.isalnum()]
    for _ in range(rng.randrange(4)):
        at = rng.choice(values) if values and rng.random() < 0.7 else rng.randrange(len(tokens))
        tokens[at] = rng.choice(rng.choice([_HOSTILE, tokens])) + tokens[at] * (rng.random() < 0.2)
    data = "".join(tokens).encode(rng.choice(_ENCODINGS), "surrogatepass")
    return data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data
