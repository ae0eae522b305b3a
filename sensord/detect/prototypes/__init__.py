"""The memory of channels: their embedding, and the prototypes of lessons, of groups and of the site."""
