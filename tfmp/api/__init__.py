"""Each job's order of work. The command line and `tfmp.__all__` both come here."""
