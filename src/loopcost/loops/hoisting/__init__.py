"""`hoist=True`: work that need not be sequential is done for a chunk of steps at once."""
