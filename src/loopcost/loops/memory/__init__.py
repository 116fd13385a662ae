"""What a step holds, what a loop of such steps holds, and how nested loops share a limit."""
