"""Labelled data to model folders: training, teaching and evaluation."""
