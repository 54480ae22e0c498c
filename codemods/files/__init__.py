"""Reading, walking and writing files and notebooks."""
