"""The side that runs: it measures points into a folder, and checks stored ones against the code."""
