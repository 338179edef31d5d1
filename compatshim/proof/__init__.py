"""Runs reproducers, and holds the tiny models, oracles and CPU harnesses that they share."""
