"""The detection of data that is carried in DNS names, from `dns` records."""
