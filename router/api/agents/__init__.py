"""What the Responses and Messages APIs share: histories and answers that are lists of blocks."""
