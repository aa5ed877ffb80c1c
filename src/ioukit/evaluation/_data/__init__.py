"""The tables that every stage shares."""
