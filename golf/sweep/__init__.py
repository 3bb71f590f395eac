"""Many runs from one spec: named variants over seeds, a factorial design, or a search for the best settings."""
