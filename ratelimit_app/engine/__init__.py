"""Takes a caller through the stores and counts the outcome. No Django."""
