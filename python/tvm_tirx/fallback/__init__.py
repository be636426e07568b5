"""The fallback: right, if not fast, for every function that we do not accelerate."""
