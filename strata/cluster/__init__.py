"""Starting Ray, planning the split and the memory, and placing and watching the actors."""
