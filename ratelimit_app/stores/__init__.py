"""Where the counters live: Redis, memory, and the failover between them. No Django."""
