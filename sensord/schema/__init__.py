"""Declarations that every stage shares: each feature and each attack family, declared once with typed fields."""
