"""Turning events into something for a person to read."""
