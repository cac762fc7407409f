"""`prefetch` on a rule that counts failures: only clients that have failed are tested in Redis."""
