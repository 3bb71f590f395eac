"""`golf data fetch`: hosted data sets, and the Scylla one that is built from them."""
