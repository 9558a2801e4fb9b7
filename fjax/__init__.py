"""fjax."""
