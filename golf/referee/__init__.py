"""`golf referee`: whether a finished run's score is true, judged from outside its script."""
