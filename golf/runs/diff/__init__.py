"""`golf diff`: where in the validation text two models differ."""
