"""Telling a model's answer from the reasoning that it wrote in front of it.

Some chat templates write the opening tag themselves, so only the closing one arrives. An answer
may also quote that tag. In doubt the text is kept, since stray reasoning is the smaller harm.
"""

import re

_OPENING = re.compile(r"\s*<(think|thinking|thought)>")
_FENCE = re.compile(r"^[ \t]*(```|~~~)", re.MULTILINE)


def without_thinking(text: str, *, may_quote_tag: bool) -> str:
    """What follows the leading blocks of reasoning. A block that never closes leaves nothing.

    Args:
        text: The content of a reply.
        may_quote_tag: Whether there is reason to take a lone closing tag for part of the answer.
    """
    start = 0
    while opening := _OPENING.match(text, start):
        closing = f"</{opening[1]}>"
        end = text.find(closing, opening.end())
        if end < 0:
            return ""
        start = end + len(closing)
    if start:
        return text[start:].lstrip()

    before, tag, after = text.partition("</think>")
    if tag and not may_quote_tag and _is_end_of_reasoning(before, after):
        return after.lstrip()
    return text


def _is_end_of_reasoning(before: str, after: str) -> bool:
    """Whether a tag between those texts ends a thought, and shows no sign of being quoted."""
    follows_a_sentence = not before or before.endswith(("\n", ".", "!", "?"))
    is_introduced = before.rstrip().endswith(":") or "<think>" in before
    last_line = before.rpartition("\n")[2]
    is_in_code = len(_FENCE.findall(before)) % 2 or last_line.count("`") % 2
    is_in_a_sentence = last_line.count('"') % 2 or re.match(r"""[,.;:)'"`]| +[a-z]""", after)
    return follows_a_sentence and not (is_introduced or is_in_code or is_in_a_sentence)
