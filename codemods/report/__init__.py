"""Turn an outcome into text for people and for other programs."""
