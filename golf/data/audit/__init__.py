"""`golf data audit`: damage, miscounted bytes and leaks in anyone's data set."""
