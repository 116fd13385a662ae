"""`loopcost.fuse`: mark each loop, and make it one kernel when it is lowered, if that gains."""
