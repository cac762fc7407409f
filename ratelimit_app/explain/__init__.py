"""Says what a described request would get, and why. The admin and the command both use it."""
