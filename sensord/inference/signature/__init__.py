"""Learn the patterns that identify a protocol on any port, and measure them on traffic they were not learned from."""
