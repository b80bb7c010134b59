"""A user's own kernel is a workload too. `ops.custom` describes one."""
