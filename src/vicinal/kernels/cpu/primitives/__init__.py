"""The building blocks that several operator families share."""
