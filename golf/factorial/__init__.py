"""Two-level designs and their statistics, for `golf sweep` and `golf compare`."""
