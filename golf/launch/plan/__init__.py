"""`golf plan`: what a run would do, told without data or a GPU."""
