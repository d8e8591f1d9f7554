"""Small helpers that every wing may use. They import nothing else from the library."""
