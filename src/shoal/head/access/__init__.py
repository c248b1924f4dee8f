"""Who may join or log in: the authority, tokens and keys."""
