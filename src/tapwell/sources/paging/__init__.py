"""Paging: the kinds, and the one loop that walks them."""
