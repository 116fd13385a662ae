"""The ways to checkpoint a scan. Each has `bytes` and `build`, and `choose.py` picks one."""
