"""The front end: one protocol-free core, and the HTTP APIs as adapters over it."""
