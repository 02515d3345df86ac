"""One module for each framework. Each implements the layers that the workloads are made of."""
