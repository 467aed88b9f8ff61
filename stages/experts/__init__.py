"""Where a routed expert lives, when a device cannot hold them all."""
