"""Loops that bring their own backward pass, from a stack of checkpoints."""
