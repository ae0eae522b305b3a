"""Classification of feature rows. Inference only: `sensord.training` fits the models."""
