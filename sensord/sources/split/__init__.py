"""Meter disjoint sets of connections separately, and merge the results into the stream of one `PacketSource`."""
