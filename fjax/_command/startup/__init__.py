"""What `fjax run` puts on PYTHONPATH. Anything added here would hide a module of the same name as Python starts."""
