"""This package times workloads and networks beside other libraries, and stores the results."""
