"""Reading runs: their logs and metrics, compared, drawn and exported."""
