"""`golf data build`: shards from the user's own text."""
