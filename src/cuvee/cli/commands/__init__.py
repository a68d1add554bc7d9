"""One module for each group of commands. Importing a module registers its commands."""
