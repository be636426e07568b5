"""Writes the tile program of a problem, for the tiles that a plan has chosen."""
