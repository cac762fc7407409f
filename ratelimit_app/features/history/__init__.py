"""What the rules have done: counts, records of who was blocked, and alerts."""
