"""What a cell is asked to hold, and whether it may."""
