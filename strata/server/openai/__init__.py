"""The OpenAI APIs."""
