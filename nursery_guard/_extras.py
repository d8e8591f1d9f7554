"""Where pickles of `MissingExtraError` made by version 0.1.0 look for their class."""

from nursery_guard._util.extras import MissingExtraError

__all__ = ["MissingExtraError"]
