"""The checks of `golf verify`. Each takes an entry, and yields a status and a sentence for all that it finds."""
