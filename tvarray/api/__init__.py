"""The public functions. Each documents and validates its arguments, and then delegates."""
