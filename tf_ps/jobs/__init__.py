"""The processes that train together: who they are, and how they wait for each other."""
