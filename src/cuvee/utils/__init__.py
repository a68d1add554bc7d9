"""General-purpose helpers that know nothing about models or tables."""
