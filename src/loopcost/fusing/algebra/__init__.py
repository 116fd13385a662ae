"""Small linear algebra as plain arithmetic, which XLA can fuse. It is never differentiated."""
