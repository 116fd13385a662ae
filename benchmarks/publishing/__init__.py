"""What `make publish` runs: it rebuilds every published file from results/."""
