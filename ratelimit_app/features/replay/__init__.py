"""What rules would have done to the requests in an access log."""
