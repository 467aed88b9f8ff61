"""Safetensors and GGUF files, mapped to one set of names. Nothing here imports torch."""
