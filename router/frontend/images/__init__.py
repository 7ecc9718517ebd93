"""From a conversation's image URLs to files, and to their places among its tokens."""
