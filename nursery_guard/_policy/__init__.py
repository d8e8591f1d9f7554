"""The rules that a user sets for a tree: its config, and the quota on its requests."""
