"""Token mixers: the sublayers that carry information between positions, and so keep a cache."""
