"""The test kit: seeded schedules, generated trees, a scripted model and leak checks."""
