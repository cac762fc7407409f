"""The allow and deny list, and overrides."""
