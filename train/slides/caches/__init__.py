"""Per-slide caches of tiles, features, masks and step outputs. All can be computed again."""
