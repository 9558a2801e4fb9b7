"""The transforms as users call them: pytrees, checks and caches around the flat ones in `fjax.compiler`."""
