"""Many runs from one spec: named variants over seeds, or a search for the best settings."""
