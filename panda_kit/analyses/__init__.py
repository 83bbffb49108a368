"""A bundle's tile features, and the two analyses of Mun et al. 2021: t-SNE and spliced slides."""
