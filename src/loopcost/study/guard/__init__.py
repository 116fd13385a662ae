"""`loopcost compare --python`: two environments, sampled in turn."""
