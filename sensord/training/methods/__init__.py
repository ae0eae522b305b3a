"""The learning methods of the two papers."""
