"""The manual pages, and the program that writes them and the completion scripts to a folder."""
