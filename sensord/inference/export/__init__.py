"""Export a profile to other programs. Learned bytes are escaped, so they cannot become code."""
