"""Turning a tree's events into something to read: traces, views and spans."""
