"""From files and tables in the user's IDs to arrays of codes."""
