"""Listing, decoding, splitting and resizing image collections."""
