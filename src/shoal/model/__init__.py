"""The nouns that every part shares: resources, nodes, messages, configuration and errors."""
