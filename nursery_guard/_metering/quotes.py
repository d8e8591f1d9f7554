"""What a caller asks of a model, and the most that it can cost. No I/O."""

import math
import re

import attrs

from nursery_guard import Usage
from nursery_guard._metering.apis import Api, Json
from nursery_guard._metering.metered_model import FEWEST_BYTES_PER_TOKEN, MeteredModel
from nursery_guard._metering.reading import variant_of
from nursery_guard._policy.quota import QueuedRequest

USUAL_BYTES_PER_TOKEN = 4
"""For a whole reply whose server reported no usage."""

# In tokens.
WRAPPING = 50
"""What a server's template, or a cap that we add, may add to the input."""
IMAGE = 5_000
"""What an image counts as, whatever its size in the request."""
LAST_TURN_NEWS = 2_000
"""The room that a last turn has for the tool results which come before it."""
LAST_TURN_OUTPUT = 1_000

_NOTHING = Usage()
_UNKNOWN_USD = 1
"""Held for the one request that goes to a model with no price."""
_IMAGE = re.compile(
    rb'"(?:image_url|input_image)"(?=\s*[,}])'  # as the type of a part, so once for each image
    rb'|"type":\s*"image"|"mime_?[tT]ype":\s*"image/'
)
_IMAGE_DATA = re.compile(rb"(?:iVBORw0KGgo|[/_]9j[/_]|R0lGOD|UklGR)[\w+/-]{1000,}")
"""PNG, JPEG, GIF and WebP, in base64."""


def size_of(content: bytes) -> int:
    """A request's size in bytes of text, with each image as the text that would cost as much."""
    if b"image" not in content:
        return len(content)
    images = len(_IMAGE.findall(content))
    data = sum(match.end() - match.start() for match in _IMAGE_DATA.finditer(content))
    return len(content) - data * bool(images) + images * IMAGE * FEWEST_BYTES_PER_TOKEN


@attrs.frozen(kw_only=True)
class ModelCall:
    """What a caller wants of a model."""

    api: Api
    body: Json
    size: int
    """As `size_of` gives it."""
    streams: bool
    model: str
    url: str | None
    label: str | None = None
    """The model's name in events and messages, if it is not to be `provider/model`."""
    provider: str | None = None
    """Who serves it, if the caller knows that better than the address does."""


@attrs.define(kw_only=True)
class Quote:
    """The most that one attempt can cost, for each cap on its output."""

    call: ModelCall
    model: MeteredModel
    keeps_last_turn: bool

    input: int = 0
    output: int = 0
    """What it allows for each choice, or is expected to stay under."""
    _per_input: float = 0
    _per_output: float = 0

    def to_hold(self) -> Usage:
        """Estimate anew, by what the model's replies have shown so far."""
        call, model = self.call, self.model
        self.input = math.ceil(call.size / model.bytes_per_token) + WRAPPING
        self.output = (call.api.cap(call.body) or model.largest_output) * call.api.has_output
        price = model.price_to_hold(self.input, variant_of(call.body))
        if price is None:
            return Usage(_UNKNOWN_USD, self.cost(self.output).tokens)
        self._per_input, self._per_output = price.input / 1e6, price.output / 1e6
        return self.cost(self.output)

    def cost(self, cap: int) -> Usage:
        output = cap * self.call.api.choices(self.call.body)
        usd = self.input * self._per_input + output * self._per_output
        return Usage(usd, self.input + output)

    def last_turn(self, reply: int) -> Usage:
        """The cost of a last turn that would follow a reply of this size."""
        if not self.keeps_last_turn:
            return _NOTHING
        input, output = self.input + reply + LAST_TURN_NEWS, min(self.output, LAST_TURN_OUTPUT)
        return Usage(input * self._per_input + output * self._per_output, input + output)

    def require(self, queued: QueuedRequest, cap: int) -> None:
        queued.require(self.cost(cap), self.last_turn(cap))

    def cap_within(self, queued: QueuedRequest) -> int:
        """The largest cap, up to `output`, that the attempt has room for.

        Raises:
            BudgetExhaustedError: That cap would be useless.
        """
        if not self.input:  # no budget has asked for an estimate
            self.to_hold()
        if queued.has_room(self.cost(self.output), self.last_turn(self.output)):
            return self.output
        api, body = self.call.api, self.call.body
        fits = min(api.least_cap(body), self.output) if api.cap_fields else self.output
        self.require(queued, fits)
        too_large = self.output
        while too_large - fits > 1:
            cap = (fits + too_large) // 2
            if queued.has_room(self.cost(cap), self.last_turn(cap)):
                fits = cap
            else:
                too_large = cap
        return fits
