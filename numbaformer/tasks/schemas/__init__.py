"""What each task declares to the resolver of columns, and the examples that it makes of the rows."""
