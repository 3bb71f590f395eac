"""`golf import`: a checkpoint of the challenge's starter or of its record, as a weights.pt."""
