"""The side that runs: it measures points into a folder. `runner.measure` tells the whole story."""
