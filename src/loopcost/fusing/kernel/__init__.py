"""A whole loop as one GPU kernel. docs/architecture.md has the steps, and the file for each."""
