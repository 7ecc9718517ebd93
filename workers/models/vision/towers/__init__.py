"""A file for each family of vision towers. Each defines `FamilyTower`, a subclass of `Tower`."""
