"""Rules that count failed logins."""
