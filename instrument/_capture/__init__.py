"""What runs in the user's process. It does the least that it can, and leaves the slow work to our children."""
