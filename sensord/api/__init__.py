"""The functions behind the commands. The top-level package exports them."""
