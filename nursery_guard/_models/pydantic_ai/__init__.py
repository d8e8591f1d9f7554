"""The code behind `nursery_guard.pydantic_ai`."""
