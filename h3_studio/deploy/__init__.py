"""Uploads the product to the Hub: as a Space, or as the source of a compile Job."""
