"""The command line and the graph viewer."""
