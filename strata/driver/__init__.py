"""The driver: schedules windows over token ids."""
