"""Application protocol messages and dialogues that benign and attack scenarios share."""
