"""EVE output to files and sockets."""
