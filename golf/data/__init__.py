"""Fetching, building and auditing data sets."""
