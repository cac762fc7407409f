"""What both the core admin pages and the features' pages are built from."""
