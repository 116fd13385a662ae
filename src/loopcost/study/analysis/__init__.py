"""The side that reads: from stored runs to tables. Nothing here starts a process or writes."""
