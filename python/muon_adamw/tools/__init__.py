"""`train`, `compare` and the command line. Nothing here is imported until it is used."""
