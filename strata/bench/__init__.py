"""Times a model through the HTTP API."""
