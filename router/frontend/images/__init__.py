"""Reads a conversation's image URLs into files, and places the images among its tokens."""
