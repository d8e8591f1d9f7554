"""Taking a model through its turns, in our own loop or in pydantic-ai's."""
