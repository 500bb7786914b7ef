"""Programs and ops, shown to people."""
