"""Files and live links, decoded to batches of packet records."""
