"""The operations that models are made of: a PyTorch reference, and faster GPU and CPU backends."""
