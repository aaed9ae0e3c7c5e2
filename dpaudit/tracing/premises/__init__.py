"""The premises of an accountant, each as a function of the runs' ledgers."""
