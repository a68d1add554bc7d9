"""Top-k retrieval over item codes: indexes, candidates, filters, and tuning by list quality."""
