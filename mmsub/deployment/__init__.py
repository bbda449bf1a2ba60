"""What a deployed coordinator and its hospitals both need: their papers, and their status."""
