"""The implementations of `engine.source.Source`: packets, live links, logs, and the merged output of several meters."""
