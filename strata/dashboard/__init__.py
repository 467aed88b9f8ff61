"""What a running engine shows of itself: the page at `/`, `strata status` and /metrics."""
