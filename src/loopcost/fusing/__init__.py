"""`loopcost.fuse`: mark each loop, decide for it when it is lowered, and write its algebra out."""
