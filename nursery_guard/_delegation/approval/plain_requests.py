"""Finding a plain request for a number of subagents or monitors in a person's words.

To miss a request costs the person one flag, and to invent one can cost them money. So the forms of
a request are listed here, and all other text counts for nothing.
"""

import re
from collections.abc import Iterator

from nursery_guard._util.checks import check_type


def _any_of(words: str) -> str:
    """A pattern for one of these words. An underscore joins the words of a phrase."""
    return rf"\b(?:{'|'.join(words.split()).replace('_', '[ ]')})\b"


_NUMBERS = {
    word: number
    for words in (
        "two three four five six seven eight nine ten eleven twelve",
        "zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
    )
    for number, word in enumerate(words.split(), 2)
}
_COUNT = re.compile(
    rf"""
    (?<![\w.\-\u2212]) (?<![0-9][,/:])             # not the tail of gpt4, 2.5, gpt-4 or 1,000
    (?: 0*+ (?P<digits>[1-9][0-9]{{0,8}}) | (?P<word>{"|".join(_NUMBERS)}) )
    \s++ (?: parallel(?:en?)? \s++ )?
    (?: (?P<subagents> (?:sub-?)? agent(?:s|en)? ) | (?P<monitors> monitor(?:s|en?)? ) )
    (?!-?\w|')
    """,
    re.VERBOSE,
)
_QUOTED = re.compile(
    r"""
    ```.*?(?:```|\Z) | ~~~.*?(?:~~~|\Z) | `[^`]*+`?
    | ["“„«»] [^"“”«»]*+ .? | (?<!\w)' .*? (?:'(?!\w)|\Z)
    | ^(?:[ ]*+>|[ ]{4}|\t) [^\n]*+                # a block quote, or indented code
    | :[ \t]*+\n\s*+ .*? (?=\n[ \t]*+\n|\Z)        # the paragraph that a colon introduces
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
# A line that goes on in lower case was only wrapped, and a dot after one letter is as in "e.g.".
_SENTENCE_END = re.compile(r"(?<=[.!?;])(?<!\b\w\.)\s|\n(?=[ \t]*+[\n*A-Z-])")
_LONGEST_SENTENCE = 500

_POLITE = _any_of(
    "please now then also just ok okay you_may you_can you_should let's feel_free_to "
    "i_want_you_to i'd_like_you_to bitte jetzt dann"
)
_START = _any_of(
    "use spawn start launch run allow employ i_want i_need "
    "nutze benutze verwende starte nimm erlaube"
)
_SPLIT = _any_of("split divide spread distribute parallelize parallelise fan_out verteile teile")
_WORK = _any_of(
    "do run review audit check research read search analyze analyse fix find solve write build "
    "test refactor implement summarize summarise translate prüfe lies mach mache erledige"
)
_SHARED_BY = _any_of("over across among between to into auf")
_AT_MOST = _any_of("up_to at_most exactly bis_zu höchstens maximal genau bitte dafür dazu")
# In this, a "#" stands for a count.
_REQUEST = re.compile(
    rf"""
    (?:{_POLITE},?[ ])*+
    (?: (?:with[ ]|mit[ ])? (?=[^#]*+[#](?:[^\w#]|[#]|and|und|please|bitte)*+$)  # the counts alone
      | (?: (?:{_WORK}|{_SPLIT}|for|to|für) [^#:]*? (?:,|[ ]and|[ ]und) [ ] (?:{_POLITE}[ ])*+ )?
        (?: (?P<start>{_START})[ ]
          | {_SPLIT} [^#:,]*? {_SHARED_BY}[ ]
          | {_WORK}[ ](?:this|it|these|das|es)[ ](?:with|using|mit)[ ]
          | {_WORK} [^#:,]*+ ,[ ]using[ ]
        )
    )
    (?:{_AT_MOST}[ ])*+
    (?P<counts> [#] (?: ,?[ ] (?:and[ ]|und[ ])? (?:{_AT_MOST}[ ])? [#] )*+ )
    (?P<rest_of_clause>(?:(?![ ](?:and|to|that|und)[ ])[^,:])*+)
    """,
    re.VERBOSE,
)
_DOUBT = re.compile(
    r"n't\b|"
    + _any_of(
        "not no never dont cannot without avoid instead if unless whether why how when "
        "says? said told wrote example is was were "
        "nicht nie niemals kein\\w* ohne wenn falls ob warum sagte? ist war"
    )
)
# A next clause that makes the request a condition, a negation or somebody else's words.
_TAKEN_BACK = re.compile(
    rf"""
    ,[ ] (?: (?:but[ ])? (?:only[ ]|nur[ ])? {_any_of("if unless wenn falls")}
           | {_any_of("or_not oder_nicht")}
           | (?!and[ ]|then[ ]|as[ ]) (?:\S++[ ]){{0,3}} {_any_of("says said told wrote sagte?")}
         )
    """,
    re.VERBOSE,
)

# A person also runs agents of their own, as in "Run 50 agents through the simulator".
_MAY_BE_THEIRS = re.compile(r"(?:run|start|launch|starte) \S+ agent")
_FOR_THIS_WORK = re.compile(
    r"[\W_]*+(?:$|"
    + _any_of(
        "in_parallel at_once at_a_time on_this on_it on_these for_this for_it for_these please now "
        "parallel gleichzeitig dafür dazu bitte"
    )
    + ")"
)


def requested_limits(text: str) -> dict[str, int]:
    """Read how many subagents and monitors a person plainly asks for, in English or German.

    A plain request is an order such as "Use nine subagents" or "Split this over 12 agents", or a
    sentence of counts alone. A negation, a question, a condition, a quotation and a mention are
    not requests. Neither is a sentence of more than 500 characters.

    A count is up to nine digits, or a word from two to twelve. It stands directly before "agents",
    "subagents" or "monitors", perhaps with "parallel" between. An order to run or start mere
    "agents" somewhere, as in "Run 50 agents through the simulator", is no request.

    Returns:
        The first count of each, under the keys "subagents" and "monitors", if it has one.
    """
    check_type("text", text, str)
    found: dict[str, int] = {}
    for sentence in _statements(text):
        for match in _requested_counts(sentence):
            count = int(match["digits"]) if match["digits"] else _NUMBERS[match["word"]]
            found.setdefault("subagents" if match["subagents"] else "monitors", count)
    return found


def _statements(text: str) -> Iterator[str]:
    """The person's own sentences that are not questions, in lower case and on one line."""
    text = re.sub("[\u2018\u2019]", "'", re.sub(r"\r\n?", "\n", text))
    for sentence in _SENTENCE_END.split(_QUOTED.sub(" quotation", text)):
        if "?" not in sentence and len(sentence) <= _LONGEST_SENTENCE:
            # Not unicodedata.normalize, whose time is quadratic in a run of combining marks.
            folded = sentence.casefold().replace("u\u0308", "ü").replace("o\u0308", "ö")
            line = " ".join(folded.replace("#", "_").split())
            yield line.lstrip("\ufeff*( ").removeprefix("- ")


def _requested_counts(sentence: str) -> list[re.Match[str]]:
    request = _REQUEST.match(_COUNT.sub("#", sentence))
    if (
        request is None
        or _DOUBT.search(request[0])
        or _TAKEN_BACK.match(request.string, request.end())
    ):
        return []
    counts = list(_COUNT.finditer(sentence))[: request["counts"].count("#")]
    may_be_theirs = _MAY_BE_THEIRS.match(f"{request['start']} {counts[0][0]}")
    return [] if may_be_theirs and not _FOR_THIS_WORK.match(request["rest_of_clause"]) else counts
