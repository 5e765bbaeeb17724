"""From a catalog to references: where each chunk of each variable lies."""
