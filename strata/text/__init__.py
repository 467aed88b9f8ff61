"""Text to tokens and back. Nothing here knows HTTP or the engine."""
