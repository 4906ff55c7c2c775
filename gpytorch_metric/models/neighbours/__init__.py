"""Trees and orderings, shared by all that need a point's neighbours."""
