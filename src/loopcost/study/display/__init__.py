"""What a notebook shows: text, tables and figures, each with where it is from."""
