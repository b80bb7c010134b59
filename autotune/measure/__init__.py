"""This package measures configs on a device, in processes that may crash or hang."""
