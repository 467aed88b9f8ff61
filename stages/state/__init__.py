"""What a stage remembers of each conversation."""
