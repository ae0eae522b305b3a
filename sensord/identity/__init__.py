"""Who is behind an address, and what an incident's hosts exchanged. It reads the records of any source."""
