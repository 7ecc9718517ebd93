"""The live model table: which models the server has, and which of them have workers now."""
