"""This package chooses what to measure. It holds the tasks, their tuners and the cost model."""
