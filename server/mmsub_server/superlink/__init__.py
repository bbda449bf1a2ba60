"""The SuperLink that a coordinator starts as a child process, and the Grid on it."""
