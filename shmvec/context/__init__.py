"""What the user's script has set up, and how a clean interpreter gets it."""
