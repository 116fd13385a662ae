"""The only code in `loops/` that reads one of JAX's equations or defines a primitive."""
