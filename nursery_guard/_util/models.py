"""Reading a model's name."""


def provider_of(model: str) -> str:
    """The text before the first slash, or the whole name if it has none."""
    return model.partition("/")[0]
