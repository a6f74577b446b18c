"""The kinds of data that the tasks read: the roles of their columns, and the examples made of the rows."""
