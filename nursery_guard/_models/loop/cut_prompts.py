"""Noticing that a server has cut a prompt to fit its window in silence, as Ollama does."""

import re
from collections.abc import Sequence

_SMALLEST_WINDOW = 2048
"""A smaller count is more likely a placeholder, or only the part that was not cached."""
_AT_LEAST_A_TOKEN = re.compile(r"[A-Za-z0-9]{1,10}|[^\W\x00-\x7f]{1,4}")
"""Spaces and punctuation count for nothing, since a long run of them can be one token."""
_CHARACTERS_PER_TOKEN = 4


def why_prompt_was_cut(texts: Sequence[str], tokens_read: int) -> str | None:
    """Says so if the server read under half of the fewest tokens that those texts can make.

    Args:
        texts: What any server must read. Leave out reasoning, which many drop.
        tokens_read: The server's count of the whole input, the cached part included.
    """
    by_length = sum(map(len, texts)) // _CHARACTERS_PER_TOKEN
    if not _SMALLEST_WINDOW <= tokens_read < by_length / 2:
        return None
    least = min(by_length, sum(len(_AT_LEAST_A_TOKEN.findall(text)) for text in texts))
    if tokens_read >= least / 2:
        return None
    return (
        f"the server cut the prompt: it read {tokens_read:,} tokens of at least {least:,}. "
        "Send less, or give the server a larger context window."
    )
