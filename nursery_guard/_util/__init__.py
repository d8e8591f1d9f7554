"""Small helpers that every layer may use. They import nothing else from the library."""
