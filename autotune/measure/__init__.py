"""Measuring candidates on a device, in processes that may crash or hang."""
