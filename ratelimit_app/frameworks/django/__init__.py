"""One Django request, from its arrival to the close of its response."""
