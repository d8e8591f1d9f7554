"""Making ids that a person or a model can remember, and reading a session's."""

import hashlib
import itertools
import re
import secrets
from collections.abc import Iterator

_MOODS = """
    able agile airy alert ample balmy blithe bold bonny brave breezy bright brisk bubbly calm candid
    caring cheery chipper civil classy clear clever cosy crisp curious dainty dandy dapper daring
    deft dreamy eager earnest easy elated fair fancy festive fine fleet fluent fond frank fresh
    gallant genial gentle gifted glad gleeful glossy grand handy happy hardy hearty honest hopeful
    humble jaunty jolly jovial joyful keen kind limber lithe lively loyal lucid lucky mellow merry
    mighty mild modest neat nifty nimble noble patient peppy perky placid playful plucky poised
    polite proud quick quiet radiant ready regal robust serene sleek smart snug spry steady sturdy
    sunny swift tidy trusty upbeat vivid warm wise witty
"""
_COLOURS = """
    almond amber apple apricot aqua ash auburn azure basil beige berry birch blue brass brick bronze
    brown caramel carmine cedar cerise chalk cherry cider citron clay clover cobalt cocoa copper
    coral cream crimson cyan denim ebony ember emerald fern flax flint frost garnet ginger gold
    granite grape green grey hazel honey indigo iris ivory jade jasper khaki lapis lemon lilac lime
    linen magenta mango maple marble maroon mauve melon mint mocha moss navy nutmeg ochre olive onyx
    opal orange orchid peach pearl pewter pine pink plum poppy purple quartz red rose ruby russet
    saffron sage sand scarlet sepia sienna silver slate tawny teal topaz umber violet walnut willow
"""
_ANIMALS = """
    alpaca avocet badger beagle bear beaver bee bison bobcat bunting camel canary caribou cheetah
    collie colt condor crane cricket curlew deer dingo dolphin dove duck eagle egret elk emu falcon
    ferret finch firefly fox frog gazelle gecko gibbon giraffe goose grebe gull hare hawk hedgehog
    heron hippo horse ibex ibis impala jaguar jay kestrel kite kiwi koala lamb lark lemur leopard
    linnet lion llama lynx magpie manatee marlin marmot marten meerkat moose narwhal newt ocelot
    okapi orca oriole osprey otter owl panda parrot pelican penguin petrel plover pony puffin puma
    quail quokka rabbit raven robin salmon seal sparrow stork swan tapir tern tiger toucan trout
    turtle walrus whale wolf wombat wren zebra
"""
WORDS = [text.split() for text in (_MOODS, _COLOURS, _ANIMALS)]

TASK = "task-"
"""What sets a task's id apart from a delegation's."""


def parent_id(session_id: str) -> str:
    """Ids stand for sessions here, since a resumed one is a new `Session` with its old id."""
    return session_id.rpartition(".")[0]


def is_below(session_id: str, ancestor_id: str) -> bool:
    return session_id.startswith(f"{ancestor_id}.")


def new_root_id() -> str:
    """With a letter first, so that no spreadsheet or data frame takes it for a number."""
    return f"r{secrets.token_hex(4)}"


def without_session_ids(text: str, root_id: str) -> str:
    """The core's errors name a session as "'name' (id)". The id differs from run to run."""
    return re.sub(rf" \({re.escape(root_id)}(\.[0-9]+)*\)", "", text)


def digest(*parts: str | int) -> str:
    """A short text that stands for these parts, and is the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def ids_from(seed: str, prefix: str = "") -> Iterator[str]:
    """Endless ids such as calm-teal-heron, set by the seed. The caller takes the first free one."""
    for attempt in itertools.count():
        picked = (
            words[int(digest(seed, attempt, n), 16) % len(words)] for n, words in enumerate(WORDS)
        )
        yield prefix + "-".join(picked)


def is_of_our_words(id: str) -> bool:
    """Whether `ids_from` could have made it."""
    parts = id.split("-")
    return len(parts) == len(WORDS) and all(map(list.__contains__, WORDS, parts))
