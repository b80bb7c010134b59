"""These passes run after lowering, and merge the calls of a `Network`."""
