"""The other side of each race: the same job in another library."""
